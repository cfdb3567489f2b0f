/* Runs a model that program.py has recorded: one operation at a time, on a chunk of candidates. */

/* In the order of `_OPERATIONS` there. A truth value is 0 or 1. */
enum {
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LESS, LESS_EQUAL, EQUAL, CEIL, FLOOR, SQUARE,
    SQRT, LOG2, WHERE, MULTIPLY_ADD, MULTIPLY_TWICE, DIVIDE_CEIL, SQUARE_TWICE
};
/* The others are numbers of slots. A slot holds one value for each candidate of a chunk. */
typedef struct {
    int32_t operation, result, x, y, z;
} Step;

/* The first slots are the stored columns, the given columns, the sizes and the constants. */
typedef struct {
    int count, distinct, columns, given, sizes, slot_count, output_count;
    /* The steps before `shared_steps` depend on no candidate, and are run once. */
    int step_count, shared_steps;
    Step *steps;
    int32_t *outputs;
    /* Candidates with the same columns are stored once, in order. Each has a place there. */
    int32_t *places;
    /* By chunk, and then by column. */
    float (*stored)[CHUNK];
    /* Scratch, which Python's lock keeps to one thread at a time. */
    float (*memory)[CHUNK], **slots;
} Program;

/* The build turns jump tables off, as some processors predict an indirect jump poorly. */
INLINE void run_step(int operation, int width, float *restrict result, const float *restrict x,
                     const float *restrict y, const float *restrict z) {
#define CASE(name, value)                                  \
    case name:                                             \
        for (int i = 0; i < width; i++) result[i] = value; \
        break
    switch (operation) {
        CASE(ADD, x[i] + y[i]);
        CASE(SUBTRACT, x[i] - y[i]);
        CASE(MULTIPLY, x[i] * y[i]);
        CASE(DIVIDE, x[i] / y[i]);
        CASE(MINIMUM, least(x[i], y[i]));
        CASE(MAXIMUM, most(x[i], y[i]));
        CASE(LESS, x[i] < y[i] ? 1.f : 0.f);
        CASE(LESS_EQUAL, x[i] <= y[i] ? 1.f : 0.f);
        CASE(EQUAL, x[i] == y[i] ? 1.f : 0.f);
        CASE(CEIL, ceilf(x[i]));
        CASE(FLOOR, floorf(x[i]));
        CASE(SQUARE, x[i] * x[i]);
        CASE(SQRT, sqrtf(x[i]));
        CASE(LOG2, rough_log2(x[i]));
        CASE(WHERE, float_of((bits_of(y[i]) & -(x[i] != 0)) | (bits_of(z[i]) & -(x[i] == 0))));
        CASE(MULTIPLY_ADD, x[i] * y[i] + z[i]);
        CASE(MULTIPLY_TWICE, x[i] * y[i] * z[i]);
        CASE(DIVIDE_CEIL, ceilf(x[i] / y[i]));
        CASE(SQUARE_TWICE, fourth_power(x[i]));
    }
#undef CASE
}

INLINE void run_steps(const Step *step, const Step *end, int width, float *const *slots) {
    for (; step < end; step++)
        run_step(step->operation, width, slots[step->result], slots[step->x], slots[step->y],
                 slots[step->z]);
}

/* Few candidates need only the start of each slot. Each width has its own code, with no loops. */
INLINE void run_steps_on(const Step *step, const Step *end, int64_t count, float *const *slots) {
    if (count > 48) run_steps(step, end, CHUNK, slots);
    else if (count > 32) run_steps(step, end, 48, slots);
    else if (count > 16) run_steps(step, end, 32, slots);
    else run_steps(step, end, 16, slots);
}

/* Runs `count` candidates: the `rows`, or else all. `given` and `results` go by that order. */
INLINE void run_program(const Program *p, const float *sizes, const int64_t *rows,
                        const float *given, int64_t count, float *results) {
    for (int j = 0; j < p->sizes; j++) {
        float *slot = p->memory[p->columns + p->given + j];
        for (int i = 0; i < CHUNK; i++) slot[i] = sizes[j];
    }
    const Step *own = p->steps + p->shared_steps, *end = p->steps + p->step_count;
    run_steps_on(p->steps, own, count, p->slots);

    const int64_t computed = rows || p->given ? count : p->distinct;
    for (int64_t at = 0; at < computed; at += CHUNK) {
        const int size = computed - at < CHUNK ? computed - at : CHUNK;
        for (int j = 0; j < p->columns; j++)
            p->slots[j] = rows ? p->memory[j] : p->stored[at / CHUNK * p->columns + j];
        for (int i = 0; rows && i < size; i++) {
            const uint64_t row = p->places[rows[at + i]];
            const float *values = p->stored[row / CHUNK * p->columns] + row % CHUNK;
            for (int j = 0; j < p->columns; j++) p->memory[j][i] = values[j * CHUNK];
        }
        for (int j = 0; j < p->given; j++)
            memcpy(p->memory[p->columns + j], given + j * count + at, size * sizeof(float));
        run_steps_on(own, end, size, p->slots);
        for (int j = 0; j < p->output_count; j++)
            memcpy(results + j * count + at, p->slots[p->outputs[j]], size * sizeof(float));
    }
    for (float *result = results; computed < count && result < results + p->output_count * count;
         result += count)
        for (int64_t i = count - 1; i > 0; i--) result[i] = result[p->places[i]];
}
