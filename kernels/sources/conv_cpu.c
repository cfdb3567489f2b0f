/* A convolution in any direction: one plain sum for each element of the result.
 *
 * Define the element type (FP16, BF16 or FP32), and the result (WRITES_X, WRITES_W or WRITES_Y).
 */
#include <stdint.h>
#include <string.h>

#if defined(FP32)
typedef float Element;
static float widen(Element x) { return x; }
static Element narrow(float x) { return x; }
#else
typedef uint16_t Element;
static uint32_t bits_of(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
static float float_of(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
#if defined(BF16)
static float widen(Element x) { return float_of((uint32_t)x << 16); }
static Element narrow(float x) {
    uint32_t bits = bits_of(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
/* By hand, because not every compiler has _Float16. */
static float widen(Element x) {
    uint32_t sign = (uint32_t)(x & 0x8000) << 16, rest = x & 0x7fff;
    if (rest < 0x400) return float_of(sign | bits_of(rest * 0x1p-24f));
    return float_of(sign | ((rest << 13) + ((rest < 0x7c00 ? 112u : 224u) << 23)));
}
static Element narrow(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, rest = bits_of(x) & 0x7fffffff;
    float size = float_of(rest);
    if (x != x) return 0x7e00;
    if (size >= 65520.0f) return sign | 0x7c00;
    /* Floats near a half are as far apart as subnormal halves, so the addition rounds. */
    if (size < 0x1p-14f) return sign | (bits_of(size + 0.5f) - bits_of(0.5f));
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}
#endif
#endif

/* Sizes and strides (in elements) run over count, channel, row and column, whatever the layout. */
typedef struct {
    Element *data;
    int64_t size[4], stride[4];
} Tensor;

typedef struct {
    Tensor x, w, y;
    int64_t step[2], pad[2], gap[2], groups;
} Job;

#define EACH(i, end) for (int64_t i = 0; i < (end); i++)

static Element *at(const Tensor *t, int64_t n, int64_t c, int64_t h, int64_t w) {
    return t->data + n * t->stride[0] + c * t->stride[1] + h * t->stride[2] + w * t->stride[3];
}

static double get(const Tensor *t, int64_t n, int64_t c, int64_t h, int64_t w) {
    return widen(*at(t, n, c, h, w));
}

#if defined(WRITES_X)
#define RESULT x

/* The output whose tap meets an input along one axis, or -1. */
static int64_t output_of(const Job *j, int axis, int64_t input, int64_t tap) {
    int64_t span = input + j->pad[axis] - tap * j->gap[axis], output = span / j->step[axis];
    return span >= 0 && span % j->step[axis] == 0 && output < j->y.size[2 + axis] ? output : -1;
}

static double sum(const Job *j, int64_t n, int64_t c, int64_t h, int64_t w) {
    int64_t filters = j->w.size[0] / j->groups, first = c / j->w.size[1] * filters;
    int64_t channel = c % j->w.size[1];
    double total = 0;
    EACH(r, j->w.size[2]) EACH(s, j->w.size[3]) {
        int64_t p = output_of(j, 0, h, r), q = output_of(j, 1, w, s);
        if (p < 0 || q < 0) continue;
        EACH(k, filters) total += get(&j->y, n, first + k, p, q) * get(&j->w, first + k, channel, r, s);
    }
    return total;
}
#else
/* The input that an output's tap meets along one axis, or a negative number in the padding. */
static int64_t input_of(const Job *j, int axis, int64_t output, int64_t tap) {
    int64_t input = output * j->step[axis] - j->pad[axis] + tap * j->gap[axis];
    return input < j->x.size[2 + axis] ? input : -1;
}

static int64_t first_channel(const Job *j, int64_t k) {
    return k / (j->w.size[0] / j->groups) * j->w.size[1];
}

#if defined(WRITES_Y)
#define RESULT y

static double sum(const Job *j, int64_t n, int64_t k, int64_t p, int64_t q) {
    int64_t first = first_channel(j, k);
    double total = 0;
    EACH(r, j->w.size[2]) EACH(s, j->w.size[3]) {
        int64_t h = input_of(j, 0, p, r), w = input_of(j, 1, q, s);
        if (h < 0 || w < 0) continue;
        EACH(c, j->w.size[1]) total += get(&j->x, n, first + c, h, w) * get(&j->w, k, c, r, s);
    }
    return total;
}
#else
#define RESULT w

static double sum(const Job *j, int64_t k, int64_t c, int64_t r, int64_t s) {
    int64_t channel = first_channel(j, k) + c;
    double total = 0;
    EACH(n, j->y.size[0]) EACH(p, j->y.size[2]) EACH(q, j->y.size[3]) {
        int64_t h = input_of(j, 0, p, r), w = input_of(j, 1, q, s);
        if (h >= 0 && w >= 0) total += get(&j->x, n, channel, h, w) * get(&j->y, n, k, p, q);
    }
    return total;
}
#endif
#endif

void convolve(const Job *j) {
    const Tensor *out = &j->RESULT;
    EACH(n, out->size[0]) EACH(c, out->size[1]) EACH(h, out->size[2]) EACH(w, out->size[3])
        *at(out, n, c, h, w) = narrow((float)sum(j, n, c, h, w));
}
