/* The hot loop of the analytical model. analytical/gemm.py defines and explains it, and this
 * repeats that operation for operation, so that the two agree to the last bit. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>

/* The fields of CandidateCoefficients and DeviceCoefficients, in order. */
enum {
    BLOCK_M, BLOCK_N, BLOCK_K, GRAIN_M, GRAIN_N, GRAIN_K, SPLIT_K, GROUP_M, CHIPLETS_PER_ROW,
    MOST_CHIPLETS_M, UNITS, OCCUPANCY, BLOCK_GRAIN,
    REFETCHES, SERIAL_LOADS, LAUNCH_US, MATH_US, STALL_US, LATENCY_US, A_LOAD_US, B_LOAD_US,
    A_RUNS_PER_BYTE, B_RUNS_PER_BYTE, STORE_US, BLOCK_US, SUM_FIXED_US, SUM_ELEMENT_US, COLUMNS
};
typedef struct {
    float itemsize, a_transposed, b_transposed, stream_us, line_bytes, run_overhead_bytes,
        misalignment_overhead, dram_overhead_share, written_bytes_per_element, chiplets,
        l2_bytes_per_chiplet, last_cache_bytes, l2_us_per_byte, llc_us_per_byte, dram_us_per_byte;
} Device;

/* Candidates are stored in chunks, so that the loop reads memory in one stream. */
#define CHUNK 64
typedef struct {
    float column[COLUMNS][CHUNK];
} Chunk;

typedef struct {
    int64_t m, n, k, batch;
} Problem;

#define INLINE static inline __attribute__((always_inline))
INLINE float least(float x, float y) { return x < y ? x : y; }
INLINE float most(float x, float y) { return x > y ? x : y; }
INLINE float fourth_power(float x) { return (x * x) * (x * x); }
INLINE float fetches(float once_per_window, float overflow) {
    return 1 + overflow * most(once_per_window - 1, 0);
}

INLINE float alignment_of(const Device *d, int64_t row) {
    int64_t bytes = row * (int64_t)d->itemsize;
    return least((float)(bytes & -bytes), d->line_bytes);
}

INLINE float run_overhead(const Device *d, int64_t row) {
    float shortfall = d->line_bytes - alignment_of(d, row);
    return d->run_overhead_bytes + d->misalignment_overhead * shortfall;
}

/* The counts and cost terms of the chunk that was computed last. */
typedef struct {
    float tiles_m[CHUNK], tiles_n[CHUNK], steps[CHUNK], unit_blocks[CHUNK], waves[CHUNK];
    float rows[CHUNK], columns[CHUNK];
    float compute[CHUNK], loads[CHUNK], l2[CHUNK], far[CHUNK], latency[CHUNK], epilogue[CHUNK];
} Detail;

/* The problem, and what follows from it whatever the candidate. */
typedef struct {
    float m, n, k, batch, outputs;
    float a_overhead, b_overhead, a_bytes, b_bytes, l2_overflow, overflow, written;
} Sizes;

#define C(name) chunk->column[name][i]

/* A GPU's kernels are plain: they pad whole tiles, load while they multiply, and load for each
 * tile. The loops below get such facts as constants, so the compiler drops what has no effect. */
INLINE int is_plain(const Chunk *chunk, int i) {
    const int64_t block_k = C(BLOCK_K);
    return C(GRAIN_M) == C(BLOCK_M) && C(GRAIN_N) == C(BLOCK_N) && C(GRAIN_K) == C(BLOCK_K) &&
           !(block_k & (block_k - 1)) && C(SERIAL_LOADS) == 0 && C(REFETCHES) == 1;
}

INLINE void counts(const Chunk *restrict chunk, int width, Sizes s, Detail *restrict x) {
    for (int i = 0; i < width; i++) {
        x->tiles_m[i] = ceilf(s.m / C(BLOCK_M));
        x->tiles_n[i] = ceilf(s.n / C(BLOCK_N));
        x->steps[i] = ceilf(s.k / (C(BLOCK_K) * C(SPLIT_K)));
    }
    for (int i = 0; i < width; i++) {
        float blocks = x->tiles_m[i] * x->tiles_n[i] * s.batch * C(SPLIT_K);
        x->unit_blocks[i] = ceilf(blocks / (C(UNITS) * C(BLOCK_GRAIN))) * C(BLOCK_GRAIN);
        x->rows[i] = s.m / x->tiles_m[i];
    }
    for (int i = 0; i < width; i++) {
        x->waves[i] = ceilf(x->unit_blocks[i] / (C(OCCUPANCY) * C(BLOCK_GRAIN))) * C(BLOCK_GRAIN);
        x->columns[i] = s.n / x->tiles_n[i];
    }
}

INLINE void on_unit(const Chunk *restrict chunk, int width, Device d, Sizes s, int plain,
                    Detail *restrict x) {
    for (int i = 0; i < width; i++) {
        float grain = C(BLOCK_GRAIN), unit_blocks = x->unit_blocks[i];
        float waves = x->waves[i], serial_steps = waves * x->steps[i];
        float rows = x->rows[i], columns = x->columns[i];
        float unit_area = unit_blocks * (C(BLOCK_M) * C(BLOCK_N)), depth = x->steps[i] * C(BLOCK_K);
        if (!plain) {
            float padded = (ceilf(least(rows, C(BLOCK_M)) / C(GRAIN_M)) * C(GRAIN_M)) *
                           (ceilf(least(columns, C(BLOCK_N)) / C(GRAIN_N)) * C(GRAIN_N));
            float first_tile = least(C(BLOCK_M), s.m) * least(C(BLOCK_N), s.n);
            unit_area = most(unit_blocks * padded, first_tile * grain);
            depth = most(s.k / C(SPLIT_K), x->steps[i] * C(GRAIN_K));
        }
        float a_load = C(A_LOAD_US) + d.stream_us * (s.a_overhead * C(A_RUNS_PER_BYTE));
        float b_load = C(B_LOAD_US) + d.stream_us * (s.b_overhead * C(B_RUNS_PER_BYTE));
        x->loads[i] = unit_blocks * depth * (rows * a_load + columns * b_load);
        float stalls = serial_steps * C(STALL_US) / least(most(unit_blocks, 1), C(OCCUPANCY));
        float compute = unit_area * depth * C(MATH_US) + stalls;
        x->compute[i] = plain ? compute : compute + C(SERIAL_LOADS) * x->loads[i];
        x->latency[i] = serial_steps * C(LATENCY_US);
        x->epilogue[i] = unit_blocks * rows * columns * C(STORE_US) + waves * C(BLOCK_US);
    }
}

INLINE void traffic(const Chunk *restrict chunk, int width, Device d, Sizes s, int has_llc,
                    int overflows, Detail *restrict x) {
    for (int i = 0; i < width; i++) {
        float a_times = 1 + C(REFETCHES) * (x->tiles_n[i] - 1);
        float b_times = 1 + C(REFETCHES) * (x->tiles_m[i] - 1);
        x->l2[i] = (s.a_bytes * a_times + s.b_bytes * b_times) * d.l2_us_per_byte;

        float window = least(C(UNITS) * C(OCCUPANCY), x->tiles_m[i] * x->tiles_n[i]);
        float tallest = most(C(GROUP_M), window / x->tiles_n[i]);
        float window_m = least(least(tallest, x->tiles_m[i]), window);
        float a_per_window = a_times * window_m / window, b_per_window = b_times / window_m;

        float chiplets_m = least(C(MOST_CHIPLETS_M), most(x->tiles_m[i] * C(CHIPLETS_PER_ROW), 1));
        float chiplets_n = least(d.chiplets / chiplets_m, x->tiles_n[i]);
        float a_misses = chiplets_n * fetches(a_per_window, s.l2_overflow);
        float b_misses = chiplets_m * fetches(b_per_window, s.l2_overflow);
        float llc = (s.a_bytes * a_misses + s.b_bytes * b_misses) * d.llc_us_per_byte;

        a_misses = overflows ? fetches(a_per_window, s.overflow) : 1;
        b_misses = overflows ? fetches(b_per_window, s.overflow) : 1;
        a_misses += d.dram_overhead_share * (s.a_overhead * C(A_RUNS_PER_BYTE));
        b_misses += d.dram_overhead_share * (s.b_overhead * C(B_RUNS_PER_BYTE));
        float dram = (s.a_bytes * a_misses + s.b_bytes * b_misses + s.written) * d.dram_us_per_byte;
        x->far[i] = has_llc ? most(llc, dram) : dram;
    }
}

INLINE void totals(const Chunk *restrict chunk, int width, Sizes s, const Detail *restrict x,
                   float *restrict times) {
    float largest[CHUNK], powers[CHUNK], scales[CHUNK];
    for (int i = 0; i < width; i++) {
        float near = most(x->loads[i], x->l2[i]);
        largest[i] = most(most(x->compute[i], near), most(x->far[i], x->latency[i]));
        scales[i] = 1 / largest[i];
    }
    for (int i = 0; i < width; i++) {
        float near = most(x->loads[i], x->l2[i]), scale = scales[i];
        powers[i] = (fourth_power(x->compute[i] * scale) + fourth_power(near * scale)) +
                    (fourth_power(x->far[i] * scale) + fourth_power(x->latency[i] * scale));
    }
    for (int i = 0; i < width; i++) {
        float main_loop = largest[i] * sqrtf(sqrtf(powers[i]));
        float split_k_sum = C(SUM_FIXED_US) + s.outputs * C(SUM_ELEMENT_US);
        times[i] = C(LAUNCH_US) + main_loop + x->epilogue[i] + split_k_sum;
    }
}
#undef C

/* Writes to `times` the predictions for the first `width` candidates of each of `count` chunks. */
INLINE void cost_loop(const Chunk *restrict chunks, size_t count, int width, int plain,
                      const Device *device, const Problem *p, float *restrict times,
                      Detail *restrict x) {
    const Device d = *device;
    const float m = p->m, n = p->n, k = p->k, batch = p->batch;
    const float entry_bytes = (m + n) * k * d.itemsize;
    const Sizes s = {
        m, n, k, batch, m * n * batch,
        .a_overhead = run_overhead(&d, d.a_transposed ? p->m : p->k),
        .b_overhead = run_overhead(&d, d.b_transposed ? p->k : p->n),
        .a_bytes = m * k * batch * d.itemsize,
        .b_bytes = n * k * batch * d.itemsize,
        .l2_overflow = most(1 - d.l2_bytes_per_chiplet / entry_bytes, 0),
        .overflow = most(1 - d.last_cache_bytes / entry_bytes, 0),
        .written = m * n * batch * d.written_bytes_per_element,
    };
    /* The loops are short, because one long chain of divisions would stall the CPU. */
    for (const Chunk *chunk = chunks; chunk < chunks + count; chunk++, times += CHUNK) {
        counts(chunk, width, s, x);
        if (plain) on_unit(chunk, width, d, s, 1, x);
        else on_unit(chunk, width, d, s, 0, x);
        /* Most GPUs have no cache beyond L2, and many problems fit the last one. */
        if (d.llc_us_per_byte) traffic(chunk, width, d, s, 1, 1, x);
        else if (s.overflow) traffic(chunk, width, d, s, 0, 1, x);
        else traffic(chunk, width, d, s, 0, 0, x);
        totals(chunk, width, s, x, times);
    }
}
