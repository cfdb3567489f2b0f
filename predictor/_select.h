/* Finding the fastest few of many candidates, and which candidates apply. */
#include <float.h>
#include <stdlib.h>
#include <string.h>

/* What decides whether a candidate applies, in the order that GemmCostTable passes it. */
typedef struct {
    int64_t block_m, block_n, block_k, split_k, least_m, least_n, least_k, most_m;
    int64_t most_tiles, scratch_bytes, offered, tie_rank[2];
} Rule;

typedef struct {
    long long partial_sum_bytes, max_workspace_bytes;
} Limits;

/* Picks are sorted by `key`. Its high half is the bits of a positive time, which sort as the time
 * does, and its low half breaks ties. */
typedef struct {
    int64_t key;
    int32_t row;
    float uncertainty;
} Pick;

INLINE int32_t bits_of(float x) {
    int32_t bits;
    return memcpy(&bits, &x, sizeof x), bits;
}
INLINE float float_of(int32_t bits) {
    float x;
    return memcpy(&x, &bits, sizeof x), x;
}
INLINE int64_t key_of(float time, int64_t rank) { return (int64_t)bits_of(time) << 32 | rank; }
INLINE float time_of(Pick pick) { return float_of((int32_t)(pick.key >> 32)); }
INLINE int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }

/* Repeats `problem_conditions` of kernels/tiling.py. It must be exact, so it runs in integers,
 * and only for the few candidates that are fast enough to be picked. */
INLINE int applies(const Limits *limits, const Rule *rule, const Problem *p) {
    if (!rule->offered || p->m > rule->most_m) return 0;
    if (p->m < rule->least_m || p->n < rule->least_n || p->k < rule->least_k) return 0;
    int64_t splits = rule->split_k, workspace = rule->scratch_bytes;
    /* With this many steps every split has work, and the divisions can be spared. */
    if (p->k < splits * (splits - 1) * rule->block_k) {
        int64_t steps = ceil_div(p->k, rule->block_k);
        if (splits > ceil_div(steps, ceil_div(steps, splits))) return 0;
    }
    workspace += (splits > 1) * splits * limits->partial_sum_bytes * p->batch * p->m * p->n;
    if (workspace > limits->max_workspace_bytes) return 0;
    if (p->m * p->n * p->batch <= rule->most_tiles) return 1;
    int64_t tiles = ceil_div(p->m, rule->block_m) * ceil_div(p->n, rule->block_n) * p->batch;
    return tiles <= rule->most_tiles;
}

#define MOST_PILES 256

/* The bits of positive times sort as the times do, and are quicker to compare. */
typedef int32_t Bits __attribute__((may_alias));

/* Returns the bits of a time above `below` that at least `wanted` times, and few more, do not
 * exceed. Bisection vectorises, whereas a heap would mispredict a branch at every step. */
INLINE int32_t bound_for(const float *times, int32_t count, int32_t wanted, int32_t below) {
    const int32_t infinity = bits_of(INFINITY);
    if (wanted >= count) return infinity;
    /* Deal the times into piles, and keep the least of each. With 16 piles for every 6 wanted,
     * few of the fastest share one, so a bound for the piles is nearly as tight and far cheaper. */
    const int64_t piles = ceil_div(wanted, 6) * 16;
    const Bits *bits = (const Bits *)times;
    Bits least_of[MOST_PILES];
    if (piles <= MOST_PILES && 2 * piles <= count) {
        for (int32_t pile = 0; pile < piles; pile += 16) {
            int32_t own[16];
            memcpy(own, bits + pile, sizeof own);
            for (int64_t at = pile + piles; at + 16 <= count; at += piles)
#pragma GCC unroll 1
                for (int i = 0; i < 16; i++) own[i] = bits[at + i] < own[i] ? bits[at + i] : own[i];
            memcpy(least_of + pile, own, sizeof own);
        }
        bits = least_of, count = piles;
    }
    int32_t lowest = infinity, highest = below + 1;
    for (int32_t i = 0; i < count; i++) {
        lowest = bits[i] < lowest ? bits[i] : lowest;
        highest = bits[i] > highest ? bits[i] : highest;
    }
    int32_t above = highest < infinity ? highest : infinity;
    below = below < lowest ? lowest - 1 : below;
    while (above - below > 1) {
        int32_t middle = below + (above - below) / 2, under = 0;
        for (int32_t i = 0; i < count; i++) under += bits[i] <= middle;
        if (under < wanted) below = middle;
        else above = middle;
        if (under >= wanted && under <= wanted + 2) break;
    }
    return above;
}

/* Lists and counts the rows whose time's bits are above `below`, and at most `bound`. */
INLINE int32_t rows_between(const float *times, int32_t count, int32_t below, int32_t bound,
                            int32_t *rows) {
    int32_t found = 0;
#define IS_BETWEEN(i) ((uint32_t)bits_of(times[i]) - below - 1 < (uint32_t)(bound - below))
    /* Python builds with -fwrapv, under which a 32-bit index would keep the loads scalar. */
    for (int64_t at = 0; at < count; at += 32) {
        /* A bit for each of a block's rows, since making those vectorises. */
        uint32_t inside = 0;
        if (at + 32 <= count)
            for (int32_t i = 0; i < 32; i++) inside |= (uint32_t)IS_BETWEEN(at + i) << i;
        else
            for (int32_t i = 0; at + i < count; i++) inside |= (uint32_t)IS_BETWEEN(at + i) << i;
        for (; inside; inside &= inside - 1) rows[found++] = at + __builtin_ctz(inside);
    }
#undef IS_BETWEEN
    return found;
}

static int by_key(const void *x, const void *y) {
    int64_t first = ((const Pick *)x)->key, second = ((const Pick *)y)->key;
    return (first > second) - (first < second);
}

/* Eight integers. Comparing two such gives -1 where it holds, and 0 elsewhere. */
typedef int32_t Mask __attribute__((vector_size(32), aligned(4), may_alias));
#define MASK(pointer) (*(Mask *)(pointer))

#define FEW 192
INLINE void sort_picks(Pick *picks, int32_t count) {
    if (count > FEW) return qsort(picks, count, sizeof(Pick), by_key);
    /* Keys are distinct, so a pick's place is the number of smaller ones. */
    Pick unsorted[FEW];
    int32_t times[FEW + 8], ranks[FEW + 8];
    MASK(times + count) = MASK(ranks + count) = (Mask){0};
    for (int32_t i = 0; i < count; i++) {
        unsorted[i] = picks[i];
        times[i] = picks[i].key >> 32, ranks[i] = (int32_t)picks[i].key;
    }
    for (int32_t at = 0; at < count; at += 8) {
        const Mask own_times = MASK(times + at), own_ranks = MASK(ranks + at);
        Mask places = {0};
        for (int32_t j = 0; j < count; j++) places -= times[j] + (ranks[j] < own_ranks) < own_times;
        for (int32_t i = 0; i < 8 && at + i < count; i++) picks[places[i]] = unsorted[at + i];
    }
}

/* Puts the `wanted` fastest that apply into `picks`, in order, and counts them. `picks` and
 * `rows` have room for every candidate. */
INLINE int32_t select_fastest(const float *times, const Rule *rules, int32_t count,
                              const Limits *limits, const Problem *p, int32_t wanted,
                              int32_t *rows, Pick *picks) {
    int32_t found = 0, seen = 0, below = -1;
    /* Some picks do not apply, so each pass raises the bound, by a growing margin. */
    for (int64_t spare = 0; found < wanted && below < bits_of(INFINITY); spare = 2 * spare + 4) {
        int64_t total = (int64_t)seen + wanted - found + spare;
        int32_t bound = bound_for(times, count, total < count ? (int32_t)total : count, below);
        int32_t new = rows_between(times, count, below, bound, rows);
        for (int32_t i = 0; i < new; i++) {
            const Rule *rule = &rules[rows[i]];
            picks[found] = (Pick){key_of(times[rows[i]], rule->tie_rank[p->m >= p->n]), rows[i], 0};
            found += applies(limits, rule, p);
        }
        seen += new, below = bound;
    }
    sort_picks(picks, found);
    return found < wanted ? found : wanted;
}

/* Puts into `picks`, in order, the finite times that are at most `margin` times the `wanted`-th
 * least, and perhaps a few more, and counts them. Ties go to the earlier row. */
INLINE int32_t select_leading(const float *times, int32_t count, int32_t wanted, float margin,
                              int32_t *rows, Pick *picks) {
    const float bound = least(margin * float_of(bound_for(times, count, wanted, -1)), FLT_MAX);
    const int32_t found = rows_between(times, count, -1, bits_of(bound), rows);
    for (int32_t i = 0; i < found; i++)
        picks[i] = (Pick){key_of(times[rows[i]], rows[i]), rows[i], 0};
    sort_picks(picks, found);
    return found;
}
