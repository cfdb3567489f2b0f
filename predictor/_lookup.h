/* A lookup among tilecast's GEMM kernels: the analytical model ranks all candidates, and the
 * networks re-rank the shortlist. residual/gemm_features.py defines the features. */

#define SHORTLIST 24
#define FINALISTS 12
#define FIRST_PICKS 8
#define PROBLEM_FEATURES 10
#define SCHEDULE_FEATURES 16
/* Constants make faster code, so the shipped network's shape is one, and any other's in part. */
static const Shape DISTILLED = {PROBLEM_FEATURES, SCHEDULE_FEATURES, 32, 24};
INLINE Shape shape_of(const Correction *c) {
    return (Shape){PROBLEM_FEATURES, SCHEDULE_FEATURES, c->shape.first, c->shape.second};
}

#define PADDED_COLUMNS 32

typedef struct {
    int32_t count;
    int is_plain;
    Chunk *chunks;
    /* The same again, with each candidate's together. */
    float (*by_row)[PADDED_COLUMNS];
    Rule *rules;
    Device device;
    Limits limits;
    Corrections corrections;
} Candidates;

/* The arrays have room for every candidate. */
typedef struct {
    float *times;
    int32_t *rows;
    Pick *picks;
    int32_t found;
    /* Past the shortlist, a time is `scale` times the analytical one, and at least `floor`. */
    float scale, floor;
} Ranking;

INLINE float power_of_two_in(int64_t size, float cap) { return least((float)(size & -size), cap); }

INLINE void problem_features(const Device *d, const Problem *p, float *features) {
    const float m = p->m, n = p->n, k = p->k, batch = p->batch;
    const float values[PROBLEM_FEATURES] = {
        m, n, k, batch, (m + n) * k * batch * d->itemsize, m * n * batch,
        alignment_of(d, d->a_transposed ? p->m : p->k),
        alignment_of(d, d->b_transposed ? p->k : p->n),
        power_of_two_in(p->n, 128), power_of_two_in(p->k, 4096),
    };
    for (int j = 0; j < PROBLEM_FEATURES; j++) features[j] = rough_log2(values[j]);
}

INLINE void schedule_features(const Chunk *restrict chunk, const Detail *restrict x,
                              const float *restrict total, const Problem *p,
                              float (*restrict features)[BATCH]) {
    const float m = p->m, n = p->n, batch = p->batch;
    for (int i = 0; i < SHORTLIST; i++) {
#define C(name) chunk->column[name][i]
        float share = 1 / total[i], blocks = x->tiles_m[i] * x->tiles_n[i] * batch * C(SPLIT_K);
        features[0][i] = rough_log2(total[i]);
        features[1][i] = x->compute[i] * share;
        features[2][i] = x->loads[i] * share;
        features[3][i] = x->l2[i] * share;
        features[4][i] = x->far[i] * share;
        features[5][i] = x->latency[i] * share;
        features[6][i] = x->epilogue[i] * share;
        features[7][i] = rough_log2(x->waves[i]);
        features[8][i] = rough_log2(x->steps[i]);
        features[9][i] = rough_log2(x->unit_blocks[i]);
        features[10][i] = rough_log2(x->tiles_m[i]);
        features[11][i] = rough_log2(x->tiles_n[i]);
        features[12][i] = rough_log2(m / (x->tiles_m[i] * C(BLOCK_M)));
        features[13][i] = rough_log2(n / (x->tiles_n[i] * C(BLOCK_N)));
        features[14][i] = blocks / (x->unit_blocks[i] * C(UNITS));
        features[15][i] = blocks / (x->waves[i] * C(UNITS) * C(OCCUPANCY));
#undef C
    }
}

INLINE float time_past_shortlist(const Ranking *ranking, int32_t row) {
    return most(ranking->times[row] * ranking->scale, ranking->floor);
}

/* Copies the shortlist's columns into a chunk of their own. */
INLINE void gather(const Candidates *all, const int32_t *rows, Chunk *restrict chunk) {
    for (int i = 0; i < SHORTLIST; i += 8)
        for (int name = 0; name < COLUMNS; name += 4) {
            /* Each half of these has four columns of one row, and is transposed with the others. */
            Lanes r[4];
            for (int j = 0; j < 4; j++) {
                const float *low = all->by_row[rows[i + j]], *high = all->by_row[rows[i + j + 4]];
                r[j] = SHUFFLE(LANES(low + name), LANES(high + name), 0, 1, 2, 3, 8, 9, 10, 11);
            }
            const Lanes evens[] = {EVENS(r[0], r[1]), EVENS(r[2], r[3])};
            const Lanes odds[] = {ODDS(r[0], r[1]), ODDS(r[2], r[3])};
            const Lanes columns[] = {EVENS(evens[0], evens[1]), EVENS(odds[0], odds[1]),
                                     ODDS(evens[0], evens[1]), ODDS(odds[0], odds[1])};
            for (int j = 0; j < 4 && name + j < COLUMNS; j++)
                LANES(chunk->column[name + j] + i) = columns[j];
        }
}

/* The places of the shortlist's times, least first. Ties go to the earlier. */
INLINE void order_of(const float *times, int32_t *places) {
    int32_t before[SHORTLIST] = {0};
    for (int32_t j = 0; j < SHORTLIST; j++)
        for (int32_t i = 0; i < SHORTLIST; i++)
            before[i] += bits_of(times[j]) - (j < i) < bits_of(times[i]);
    for (int32_t i = 0; i < SHORTLIST; i++) places[before[i]] = i;
}

/* Corrects the finalists, or the `whole` shortlist, and puts them in order. */
INLINE void rerank(const Candidates *all, const Problem *p, int whole, Ranking *ranking) {
    const Corrections *every = &all->corrections;
    const int count = ranking->found < SHORTLIST ? ranking->found : SHORTLIST;
    Pick *picks = ranking->picks;
    int32_t rows[SHORTLIST], places[SHORTLIST];
    for (int i = 0; i < SHORTLIST; i++) rows[i] = picks[i < count ? i : 0].row;
    prefetch_starts(every->each, shape_of(every->each), 0, SHORTLIST, rows);
    Chunk chunk;
    Detail detail;
    float times[CHUNK], problem[PROBLEM_FEATURES], schedule[SCHEDULE_FEATURES][BATCH];
    gather(all, rows, &chunk);
    cost_loop(&chunk, 1, SHORTLIST, all->is_plain, &all->device, p, times, &detail);
    problem_features(&all->device, p, problem);
    schedule_features(&chunk, &detail, times, p, schedule);

    /* Each ensemble's first member puts the finalists first. */
    Outputs screened[MOST_CORRECTIONS];
    float exponents[SHORTLIST] = {0}, uncertainties[SHORTLIST], guesses[SHORTLIST];
    for (int at = 0; at < every->count; at++) {
        Outputs *o = screened + at;
        const Correction *c = every->each + at;
        if (c->shape.first == DISTILLED.first && c->shape.second == DISTILLED.second)
            run_members(c, DISTILLED, 0, 1, SHORTLIST, rows, problem, schedule, o);
        else run_members(c, shape_of(c), 0, 1, SHORTLIST, rows, problem, schedule, o);
        for (int i = 0; i < SHORTLIST; i++) exponents[i] += o->trust * o->outputs[0][i];
    }
    for (int i = 0; i < SHORTLIST; i++)
        guesses[i] = i < count ? times[i] * rough_exp2(exponents[i]) : INFINITY;
    order_of(guesses, places);

    const int size = whole ? SHORTLIST : FINALISTS, found = count < size ? count : size;
    for (int i = 0; i < size; i++) {
        rows[i] = picks[places[i] < count ? places[i] : 0].row;
        exponents[i] = 0, uncertainties[i] = every->uncertainty;
    }
    for (int at = 0; at < every->count; at++) {
        const Correction *c = every->each + at;
        Outputs o;
        o.trust = screened[at].trust;
        for (int e = 0; e <= c->is_distilled; e++)
            for (int i = 0; i < size; i++) o.outputs[e][i] = screened[at].outputs[e][places[i]];
        if (c->members > 1) {
            for (int e = 1; e < c->members; e++) prefetch_starts(c, shape_of(c), e, size, rows);
            float own[SCHEDULE_FEATURES][BATCH];
            for (int j = 0; j < SCHEDULE_FEATURES; j++)
                for (int i = 0; i < size; i++) own[j][i] = schedule[j][places[i]];
            run_members(c, shape_of(c), 1, c->members, size, rows, problem, own, &o);
        }
        add_correction(c, &o, size, rows, exponents, uncertainties);
    }
    for (int i = 0; i < size; i++) guesses[i] = times[places[i]] * rough_exp2(exponents[i]);
    for (int i = 0; i < found; i++)
        picks[i] = (Pick){key_of(guesses[i], places[i]), rows[i], uncertainties[i]};
    sort_picks(picks, found < FINALISTS ? found : FINALISTS);
    if (!whole) return;

    if (found > FIRST_PICKS) sort_picks(picks + FIRST_PICKS, found - FIRST_PICKS);
    float sum = 0;
    for (int i = 0; i < found; i++) {
        sum += exponents[i];
        ranking->floor = most(ranking->floor, time_of(picks[i]));
        picks[i].key = key_of(ranking->floor, i);
    }
    ranking->scale = rough_exp2(sum / found);
    for (int32_t i = count; i < ranking->found; i++)
        picks[i].key = key_of(time_past_shortlist(ranking, picks[i].row), i);
}

/* Finds the best `wanted` candidates. With 0, it finds just the shortlist, if there is one. */
INLINE void rank(const Candidates *all, const Problem *p, int32_t wanted, Ranking *ranking) {
    Detail unused;
    cost_loop(all->chunks, ceil_div(all->count, CHUNK), CHUNK, all->is_plain, &all->device, p,
              ranking->times, &unused);
    const int whole = !wanted || wanted > FIRST_PICKS;
    if (all->corrections.count && wanted < SHORTLIST) wanted = SHORTLIST;
    ranking->found = select_fastest(ranking->times, all->rules, all->count, &all->limits, p, wanted,
                                    ranking->rows, ranking->picks);
    for (int32_t i = 0; i < ranking->found; i++)
        ranking->picks[i].uncertainty = all->corrections.uncertainty;
    ranking->scale = 1, ranking->floor = 0;
    if (all->corrections.count && ranking->found) rerank(all, p, whole, ranking);
}
