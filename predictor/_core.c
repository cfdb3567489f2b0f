/* The compiled core. _core.pyi lists what it offers, and each part has a twin in numpy. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

/* Raise this, here and in selection.py, when Python and C must change together. */
#define INTERFACE 6

/* The arithmetic, which knows nothing of Python. */
#include "_cost.h"
#include "_select.h"
#include "_correction.h"
#include "_lookup.h"
#include "_program.h"
#include "_forest.h"
#include "_routing.h"

/* It is compiled once for each instruction set, so that one build serves every processor. */
#define ROUTINES(ROUTINE, set)                                                                     \
    ROUTINE(set, rank, (const Candidates *all, const Problem *p, int32_t k, Ranking *ranking),     \
            rank(all, p, k, ranking))                                                              \
    ROUTINE(set, select,                                                                           \
            (const float *times, int32_t n, int32_t k, float margin, int32_t *rows, Pick *picks,   \
             int32_t *found),                                                                      \
            *found = select_leading(times, n, k, margin, rows, picks))                             \
    ROUTINE(set, correct,                                                                          \
            (const Corrections *all, const float *in, const int64_t *rows, int64_t width,          \
             const Pick *places, int64_t n, float *firsts, float *out),                            \
            correct_many(all, in, rows, width, places, n, firsts, out))                            \
    ROUTINE(set, run,                                                                              \
            (const Program *p, const float *sizes, const int64_t *rows, const float *given,        \
             int64_t n, float *out),                                                               \
            run_program(p, sizes, rows, given, n, out))
#define POINTER(set, name, parameters, call) void(*name) parameters;
#define DEFINE(set, name, parameters, call) FOR_##set static void name##_##set parameters { call; }
#define CHOOSE(set, name, parameters, call) widest.name = name##_##set;
#define FOR_baseline
#define FOR_avx2 __attribute__((target("avx2")))
#define FOR_avx512 __attribute__((target("avx512f")))

static struct {
    ROUTINES(POINTER, )
} widest;
ROUTINES(DEFINE, baseline)
#if defined(__x86_64__)
ROUTINES(DEFINE, avx2)
ROUTINES(DEFINE, avx512)
#endif

/* TILECAST_AVX512=0 keeps to AVX2, so that one machine can time both. */
static const char *choose_routines(void) {
#if defined(__x86_64__)
    const char *setting = getenv("TILECAST_AVX512");
    if (__builtin_cpu_supports("avx512f") && !(setting && !strcmp(setting, "0"))) {
        ROUTINES(CHOOSE, avx512)
        return "avx512";
    }
    if (__builtin_cpu_supports("avx2")) {
        ROUTINES(CHOOSE, avx2)
        return "avx2";
    }
#endif
    ROUTINES(CHOOSE, baseline)
    return "baseline";
}

/* Its Python objects. */
#include "_arguments.h"
#include "_answers.h"
#include "_models.h"
#include "_gemm_table.h"

static PyMethodDef functions[] = {
    METHOD("fastest", fastest), METHOD("spread_twins", spread_twins),
    METHOD("forest_sums", forest_sums), METHOD("uniform_load", load_of),
    METHOD("shortlist_top", shortlist_top), {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    PyTypeObject *types[] = {&answers_type, &corrections_type, &program_type, &table_type};
    PyObject *module = find_names() ? PyModule_Create(&definition) : NULL;
    for (size_t at = 0; module && at < Py_ARRAY_LENGTH(types); at++)
        if (PyModule_AddType(module, types[at]) < 0) Py_CLEAR(module);
    if (module && (PyModule_AddStringConstant(module, "INSTRUCTIONS", choose_routines()) < 0 ||
                   PyModule_AddIntMacro(module, INTERFACE) < 0))
        Py_CLEAR(module);
    return module;
}
