/* A learned correction of any widths. correction.py defines it, and this repeats that operation
 * for operation, so that the two agree to the last bit. */

/* The most candidates that are corrected at once, and the most that go through a layer together. */
#define BATCH 32
#define ROWS 4
#define MOST_WIDTH 128
/* Rows that were a power of two apart would compete for the same places in the cache. */
#define PITCH (MOST_WIDTH + 16)
#define MOST_MEMBERS 8
#define MOST_CORRECTIONS 4

/* The features that all candidates share, those of each one, and the two hidden layers' widths. */
typedef struct {
    int shared, own, first, second;
} Shape;

/* The arrays of `Correction.packed`, in order. */
enum {
    LOW, HIGH, REACH, LEAST_DEVIATIONS, STARTS, FIRST, SECOND, SECOND_BIAS, THIRD, THIRD_BIAS,
    ARRAYS
};
typedef struct {
    Shape shape;
    /* A distilled network has one member, whose second output is the ensemble's deviation. */
    int is_distilled, members, candidates;
    float distance, near, far, least_variance, variance_per_spread;
    float *array[ARRAYS];
} Correction;

typedef struct {
    /* That of the analytical model alone. */
    float uncertainty;
    int count;
    Correction each[MOST_CORRECTIONS];
} Corrections;

INLINE float clip(float x, float low, float high) { return least(most(x, low), high); }

INLINE float rough_log2(float x) {
    int32_t bits = bits_of(x);
    float f = float_of((bits & 0x7fffff) | 0x3f800000) - 1;
    return (float)((bits >> 23) - 127) + f * (1.4209f + f * (-0.5773f + f * 0.1564f));
}

INLINE float rough_exp2(float x) {
    x = clip(x, -30, 30);
    float whole = floorf(x), f = x - whole;
    float rest = 1 + f * (0.69304f + f * (0.24143f + f * (0.05204f + f * 0.01349f)));
    return rest * float_of(((int32_t)whole + 127) << 23);
}

/* Eight floats. Compilers keep vector types in registers, where they would spill arrays. */
typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));
#define LANES(pointer) (*(Lanes *)(pointer))
#define RECTIFIED(x) ((Lanes)((Mask)(x) & ((x) > 0)))
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (Mask){__VA_ARGS__})
#endif
/* In each half: x's two even lanes, and then y's. */
#define EVENS(x, y) SHUFFLE(x, y, 0, 2, 8, 10, 4, 6, 12, 14)
#define ODDS(x, y) SHUFFLE(x, y, 1, 3, 9, 11, 5, 7, 13, 15)
#define PAIR_SUMS(x, y) (EVENS(x, y) + ODDS(x, y))
/* With three vectors for each of four rows, the sums would not stay in AVX2's registers. */
#define ROWS_AT_ONCE (vectors == 3 ? 2 : ROWS)
#define EACH_SUM for (int r = 0; r < ROWS_AT_ONCE; r++) for (int v = 0; v < vectors; v++)
/* Calls `block` on two vectors of units at a time, or on three to end an odd number. */
#define IN_BLOCKS(block, width, ...)                                                      \
    for (int h = 0; h < width; h += 16) {                                                 \
        if (width - h == 24) block(3, h, __VA_ARGS__), h += 8;                            \
        else block(2, h, __VA_ARGS__);                                                    \
    }

/* Adds `inputs[row * row_step] * weights[...]` to each row's sums. */
INLINE void accumulate(int vectors, Lanes sums[ROWS][3], const float *inputs, int row_step,
                       const float *weights) {
    EACH_SUM sums[r][v] += inputs[r * row_step] * LANES(weights + 8 * v);
}

/* `fired` gets, for each unit, bits that are set if it is above zero for any of the rows. */
INLINE void first_layer(int vectors, int h, Shape s, int count, const int32_t *rows,
                        const float *starts, const float *common, float (*own)[BATCH],
                        const float *weights, float (*hidden)[PITCH], Mask *fired) {
    for (int v = 0; v < vectors; v++) fired[h / 8 + v] = (Mask){0};
    for (int i = 0; i < count; i += ROWS_AT_ONCE) {
        Lanes sums[ROWS][3];
        EACH_SUM sums[r][v] = LANES(starts + (size_t)rows[i + r] * s.first + h + 8 * v) +
                              LANES(common + h + 8 * v);
        for (int j = 0; j < s.own; j++)
            accumulate(vectors, sums, &own[j][i], 1, weights + j * s.first + h);
        EACH_SUM {
            const Mask is_positive = sums[r][v] > 0;
            fired[h / 8 + v] |= is_positive;
            LANES(hidden[i + r] + h + 8 * v) = (Lanes)((Mask)sums[r][v] & is_positive);
        }
    }
}

/* It reads only the `active` units of the first layer. The others, up to half, would add zeros. */
INLINE void second_layer(int vectors, int h, Shape s, int count, float (*hidden)[PITCH],
                         const int *active, int actives, const float *weights, const float *bias,
                         float *last) {
    for (int i = 0; i < count; i += ROWS_AT_ONCE) {
        Lanes sums[ROWS][3];
        EACH_SUM sums[r][v] = LANES(bias + h + 8 * v);
        for (const int *j = active; j < active + actives; j++)
            accumulate(vectors, sums, hidden[i] + *j, PITCH, weights + *j * s.second + h);
        EACH_SUM LANES(last + (i + r) * s.second + h + 8 * v) = RECTIFIED(sums[r][v]);
    }
}

/* A row's products are added up lane by lane, and then the lanes in pairs. */
INLINE void third_layer(const Correction *c, Shape s, size_t output, int count, const float *last,
                        float *outputs) {
    const float *weights = c->array[THIRD] + output * s.second, bias = c->array[THIRD_BIAS][output];
    for (int i = 0; i < count; i += ROWS) {
        Lanes sums[ROWS];
        for (int r = 0; r < ROWS; r++) {
            sums[r] = LANES(last + (i + r) * s.second) * LANES(weights);
            for (int h = 8; h < s.second; h += 8)
                sums[r] += LANES(last + (i + r) * s.second + h) * LANES(weights + h);
        }
        const Lanes halves = PAIR_SUMS(PAIR_SUMS(sums[0], sums[1]), PAIR_SUMS(sums[2], sums[3]));
        const Lanes other = SHUFFLE(halves, halves, 4, 5, 6, 7, 0, 1, 2, 3);
        const Lanes totals = bias + (halves + other);
        memcpy(outputs + i, &totals, ROWS * sizeof(float));
    }
}

INLINE void member_outputs(const Correction *c, Shape s, size_t member, int count,
                           const int32_t *rows, const float *shared, float (*own)[BATCH],
                           float (*outputs)[BATCH]) {
    const float *first = c->array[FIRST] + member * (s.shared + s.own) * s.first;
    const float *starts = c->array[STARTS] + member * c->candidates * s.first;
    float common[MOST_WIDTH] __attribute__((aligned(32)));
    float hidden[BATCH][PITCH] __attribute__((aligned(32)));
    float last[BATCH * MOST_WIDTH] __attribute__((aligned(32)));
    Mask fired[MOST_WIDTH / 8];
    int active[MOST_WIDTH], actives = 0;

    for (int h = 0; h < s.first; h += 8) {
        Lanes sum = {0};
        for (int j = 0; j < s.shared; j++) sum += shared[j] * LANES(first + j * s.first + h);
        LANES(common + h) = sum;
    }
    IN_BLOCKS(first_layer, s.first, s, count, rows, starts, common, own,
              first + s.shared * s.first, hidden, fired)
    for (int j = 0; j < s.first; j++) active[actives] = j, actives -= fired[j / 8][j % 8];
    IN_BLOCKS(second_layer, s.second, s, count, hidden, active, actives,
              c->array[SECOND] + member * s.first * s.second,
              c->array[SECOND_BIAS] + member * s.second, last)
    for (size_t output = member; output <= member + c->is_distilled; output++)
        third_layer(c, s, output, count, last, outputs[output]);
}

/* A row's first sums lie anywhere in a large array, so they are asked for ahead of their use. */
INLINE void prefetch_starts(const Correction *c, Shape s, size_t member, int count,
                            const int32_t *rows) {
    for (int i = 0; i < count; i++)
        for (int h = 0; h < s.first; h += 16)
            __builtin_prefetch(c->array[STARTS] + (member * c->candidates + rows[i]) * s.first + h);
}

/* One ensemble's work on a batch. Its effects fade with `trust`, which falls with the problem's
 * distance from the training range. */
typedef struct {
    float trust, outputs[MOST_MEMBERS][BATCH];
} Outputs;

/* Runs the members from `from` to before `to`. `count` is a multiple of ROWS, up to BATCH. A shape
 * that is known here makes faster code. */
INLINE void run_members(const Correction *c, Shape s, int from, int to, int count,
                        const int32_t *rows, const float *shared, float (*own)[BATCH], Outputs *o) {
    const float *low = c->array[LOW], *high = c->array[HIGH];
    float distance = c->distance, inside[MOST_WIDTH], clipped[MOST_WIDTH][BATCH];
    for (int j = 0; j < s.shared; j++) {
        inside[j] = clip(shared[j], low[j], high[j]);
        distance = most(distance, fabsf(shared[j] - inside[j]) * c->array[REACH][j]);
    }
    o->trust = clip((c->far - distance) / (c->far - c->near), 0, 1);
    for (int j = 0; j < s.own; j++)
        for (int i = 0; i < count; i += ROWS)
            for (int r = i; r < i + ROWS; r++)
                clipped[j][r] = clip(own[j][r], low[s.shared + j], high[s.shared + j]);
    for (int e = from; e < to; e++)
        member_outputs(c, s, e, count, rows, inside, clipped, o->outputs);
}

/* Adds an ensemble's log2 correction to `exponents`, and blends its uncertainty into the others. */
INLINE void add_correction(const Correction *c, const Outputs *o, int count, const int32_t *rows,
                           float *exponents, float *uncertainties) {
    float mean[BATCH] = {0}, spread[BATCH] = {0};
    for (int e = 0; e < c->members; e++)
        for (int i = 0; i < count; i++) mean[i] += o->outputs[e][i];
    for (int i = 0; i < count; i++) mean[i] /= c->members;
    for (int e = 0; e < c->members; e++)
        for (int i = 0; i < count; i++)
            spread[i] += (o->outputs[e][i] - mean[i]) * (o->outputs[e][i] - mean[i]);
    for (int i = 0; c->is_distilled && i < count; i++)
        spread[i] = o->outputs[1][i] * o->outputs[1][i];
    for (int i = 0; i < count; i++) {
        float learnt = sqrtf(c->least_variance + c->variance_per_spread * (spread[i] / c->members));
        learnt = most(learnt, c->array[LEAST_DEVIATIONS][rows[i]]);
        exponents[i] += o->trust * mean[i];
        uncertainties[i] += o->trust * (learnt - uncertainties[i]);
    }
}

/* `inputs` has `width` analytical times, and then as many of each feature. For the `count` of them
 * at `places`, or for all, `outputs` gets the corrected times, and then their uncertainties. With
 * no `rows`, every candidate is row 0.
 *
 * With `firsts` and no `places`, it guesses by each ensemble's first member alone, and keeps that
 * member's outputs there: `width` for each ensemble. With `places`, it takes them from there. */
INLINE void correct_many(const Corrections *all, const float *inputs, const int64_t *rows,
                         int64_t width, const Pick *places, int64_t count, float *firsts,
                         float *outputs) {
    const Shape s = all->each[0].shape;
    const int is_guess = firsts && !places;
    float shared[MOST_WIDTH], own[MOST_WIDTH][BATCH], exponents[BATCH], uncertainties[BATCH];
    for (int j = 0; count && j < s.shared; j++) shared[j] = inputs[(1 + j) * width];
    for (int64_t at = 0; at < count; at += BATCH) {
        const int size = count - at < BATCH ? count - at : BATCH;
        int32_t place[BATCH], batch[BATCH] = {0};
        for (int i = 0; i < size; i++) place[i] = places ? places[at + i].row : at + i;
        for (int i = 0; rows && i < size; i++) batch[i] = rows[place[i]];
        for (int e = 0; rows && e < (is_guess ? 1 : all->each->members); e++)
            prefetch_starts(all->each, s, e, size, batch);
        for (int j = 0; j < s.own; j++) {
            const float *feature = inputs + (1 + s.shared + j) * width;
            /* The last group of rows is padded with zeros. */
            memset(own[j] + (size - 1) / ROWS * ROWS, 0, ROWS * sizeof(float));
            /* A copy of a constant length is compiled inline. */
            if (!places && size == BATCH) memcpy(own[j], feature + at, sizeof own[j]);
            else if (!places) memcpy(own[j], feature + at, size * sizeof(float));
            else for (int i = 0; i < size; i++) own[j][i] = feature[place[i]];
        }
        for (int i = 0; i < size; i++) exponents[i] = 0, uncertainties[i] = all->uncertainty;
        for (const Correction *c = all->each; c < all->each + all->count; c++) {
            Outputs o;
            float *first = firsts ? firsts + (c - all->each) * width : NULL;
            const int is_known = first && places && !c->is_distilled;
            run_members(c, c->shape, is_known, is_guess ? 1 : c->members,
                        ceil_div(size, ROWS) * ROWS, batch, shared, own, &o);
            for (int i = 0; is_known && i < size; i++) o.outputs[0][i] = first[place[i]];
            if (!is_guess) add_correction(c, &o, size, batch, exponents, uncertainties);
            else for (int i = 0; i < size; i++) exponents[i] += o.trust * o.outputs[0][i];
            if (is_guess) memcpy(first + at, o.outputs[0], size * sizeof(float));
        }
        for (int i = 0; i < size; i++) exponents[i] = rough_exp2(exponents[i]);
        for (int i = 0; i < size; i++) {
            outputs[place[i]] = inputs[place[i]] * exponents[i];
            outputs[width + place[i]] = uncertainties[i];
        }
    }
}
