/* Taking arrays from Python and giving them back, without numpy's headers. */

#define METHOD(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
#define TYPE(prefix, Object, name, ...)                                                          \
    static PyMethodDef prefix##_methods[] = {__VA_ARGS__, {0}};                                  \
    static PyTypeObject prefix##_type = {                                                        \
        PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tilecast.predictor._core." name,               \
        .tp_basicsize = sizeof(Object), .tp_flags = Py_TPFLAGS_DEFAULT, .tp_new = prefix##_new,  \
        .tp_dealloc = (destructor)prefix##_free, .tp_methods = prefix##_methods}

static int refuse(const char *message) { return PyErr_SetString(PyExc_ValueError, message), 0; }
static int out_of_date(void) { return refuse("the C core is out of date; reinstall tilecast"); }
static int fits(int does) { return does || refuse("the arguments do not fit together"); }

static PyObject *numpy_empty, *float32, *int64, *cache_key;

static int find_names(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    int found = numpy && (numpy_empty = PyObject_GetAttrString(numpy, "empty")) &&
                (float32 = PyObject_CallMethod(numpy, "dtype", "s", "float32")) &&
                (int64 = PyObject_CallMethod(numpy, "dtype", "s", "int64")) &&
                (cache_key = PyUnicode_InternFromString("cache_key"));
    Py_XDECREF(numpy);
    return found;
}

/* A contiguous array's memory, which lasts while the caller holds the array. None has none. */
typedef struct {
    void *data;
    Py_ssize_t count;
} Array;

static int as_array(PyObject *object, Py_ssize_t itemsize, Array *array) {
    Py_buffer view;
    *array = (Array){NULL, 0};
    if (object == Py_None) return 1;
    if (PyObject_GetBuffer(object, &view, PyBUF_ND) < 0) return 0;
    *array = (Array){view.buf, view.len / itemsize};
    int is_right = view.itemsize == itemsize && array->count <= INT32_MAX;
    PyBuffer_Release(&view);
    return fits(is_right);
}

/* An array of rows, each of which must be below `limit`. */
static int as_rows(PyObject *object, Py_ssize_t limit, Array *rows) {
    if (!as_array(object, sizeof(int64_t), rows)) return 0;
    int are_inside = 1;
    for (Py_ssize_t i = 0; i < rows->count; i++)
        are_inside &= ((uint64_t *)rows->data)[i] < (uint64_t)limit;
    return fits(are_inside);
}

static int as_count(PyObject *object, int64_t *count) {
    return (*count = PyLong_AsLongLong(object)) > 0 || (!PyErr_Occurred() && fits(0));
}

/* `height` rows of `count` values. With a height of 1, it has one dimension. */
static PyObject *new_array(Py_ssize_t height, Py_ssize_t count, PyObject *dtype, Array *array) {
    PyObject *shape = height == 1 ? PyLong_FromSsize_t(count) : Py_BuildValue("nn", height, count);
    PyObject *arguments[] = {shape, dtype};
    PyObject *made = shape ? PyObject_Vectorcall(numpy_empty, arguments, 2, NULL) : NULL;
    Py_XDECREF(shape);
    if (made && !as_array(made, dtype == int64 ? 8 : 4, array)) Py_CLEAR(made);
    return made;
}

/* Memory that starts on a cache line. The caller frees it with `free`. */
static void *aligned(size_t bytes) {
    void *memory = aligned_alloc(64, (bytes / 64 + 1) * 64);
    return memory ? memory : PyErr_NoMemory();
}

/* A copy of an array that must have `count` values of four bytes. */
static void *copy_of(PyObject *object, Py_ssize_t count) {
    Array array;
    if (!as_array(object, 4, &array) || !fits(array.data && array.count == count)) return NULL;
    void *copy = aligned(4 * count);
    return copy ? memcpy(copy, array.data, 4 * count) : NULL;
}
