/* Corrections, programs, forests and routing, as Python sees them. */

typedef struct {
    PyObject_HEAD
    Corrections all;
} CorrectionsObject;

static int unpack(PyObject *packed, Correction *c) {
    Shape *s = &c->shape;
    PyObject *arrays;
    if (!PyArg_ParseTuple(packed, "(iiii)piifffffO!", &s->shared, &s->own, &s->first, &s->second,
                          &c->is_distilled, &c->members, &c->candidates, &c->distance, &c->near,
                          &c->far, &c->least_variance, &c->variance_per_spread, &PyTuple_Type,
                          &arrays))
        return 0;
    const Py_ssize_t inputs = s->shared + s->own, members = c->members;
    const Py_ssize_t outputs = members + c->is_distilled;
    if (PyTuple_GET_SIZE(arrays) != ARRAYS || s->first % 8 || s->second % 8 ||
        Py_MIN(s->first, s->second) < 16 || (c->is_distilled && members != 1) ||
        c->candidates < 1 || Py_MAX(inputs, s->first) > MOST_WIDTH || members > MOST_MEMBERS)
        return out_of_date();
    const Py_ssize_t counts[ARRAYS] = {
        inputs, inputs, s->shared, c->candidates, members * c->candidates * s->first,
        members * inputs * s->first, members * s->first * s->second, members * s->second,
        outputs * s->second, outputs,
    };
    for (int at = 0; at < ARRAYS; at++)
        if (!(c->array[at] = copy_of(PyTuple_GET_ITEM(arrays, at), counts[at]))) return 0;
    return 1;
}

static PyObject *corrections_new(PyTypeObject *type, PyObject *arguments,
                                 PyObject *Py_UNUSED(keywords)) {
    float uncertainty;
    PyObject *packed;
    if (!PyArg_ParseTuple(arguments, "fO!", &uncertainty, &PyTuple_Type, &packed) ||
        !fits(PyTuple_GET_SIZE(packed) <= MOST_CORRECTIONS))
        return NULL;
    CorrectionsObject *self = (CorrectionsObject *)type->tp_alloc(type, 0);
    if (self) self->all.uncertainty = uncertainty, self->all.count = PyTuple_GET_SIZE(packed);
    for (int at = 0; self && at < self->all.count; at++) {
        Correction *c = &self->all.each[at], *first = self->all.each;
        if (!unpack(PyTuple_GET_ITEM(packed, at), c) ||
            !fits(c->shape.shared == first->shape.shared && c->shape.own == first->shape.own &&
                  c->candidates == first->candidates))
            Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void corrections_free(CorrectionsObject *self) {
    for (int at = 0; at < self->all.count; at++)
        for (int name = 0; name < ARRAYS; name++) free(self->all.each[at].array[name]);
    Py_TYPE(self)->tp_free(self);
}

/* Writes the finalists' times and uncertainties to `out`, and infinity for the others. Returns the
 * finalists, which the caller frees. */
static Pick *corrected_finalists(const Corrections *all, const float *inputs, const int64_t *rows,
                                 int64_t width, int64_t finalists, float *out, int32_t *found) {
    float *firsts = PyMem_New(float, all->count * width);
    if (!firsts) return (Pick *)PyErr_NoMemory();
    widest.correct(all, inputs, rows, width, NULL, width, firsts, out);
    Pick *picks = leading((Array){out, width}, finalists, 1, found);
    if (picks) {
        *found = Py_MIN(*found, finalists);
        for (int64_t i = 0; i < 2 * width; i++) out[i] = INFINITY;
        widest.correct(all, inputs, rows, width, picks, *found, firsts, out);
    }
    PyMem_Free(firsts);
    return picks;
}

/* Takes the inputs, their rows, and perhaps a number of finalists. */
static PyObject *corrections_apply(CorrectionsObject *self, PyObject *const *given,
                                   Py_ssize_t count) {
    const Corrections *all = &self->all;
    const int height = 1 + all->each->shape.shared + all->each->shape.own;
    Array inputs, rows, outputs;
    int64_t finalists = 0;
    if (!fits(count == 2 || count == 3) || !as_array(given[0], 4, &inputs) ||
        !as_rows(given[1], all->count ? all->each->candidates : INT32_MAX, &rows) ||
        !fits(inputs.count % height == 0 && (!rows.data || rows.count * height == inputs.count)) ||
        (count == 3 && !as_count(given[2], &finalists)))
        return NULL;
    const Py_ssize_t width = inputs.count / height;
    PyObject *result = new_array(2, width, float32, &outputs);
    if (!result) return NULL;
    float *out = outputs.data;
    if (!finalists) {
        widest.correct(all, inputs.data, rows.data, width, NULL, width, NULL, out);
        return result;
    }
    int32_t found;
    Pick *picks = corrected_finalists(all, inputs.data, rows.data, width, finalists, out, &found);
    if (!picks) return Py_DECREF(result), NULL;
    PyMem_Free(picks);
    return result;
}

TYPE(corrections, CorrectionsObject, "Corrections", METHOD("apply", corrections_apply));

#define MOST_SIZES 128

static float number_of(PyObject *number) {
    if (PyFloat_CheckExact(number)) return PyFloat_AS_DOUBLE(number);
    return PyLong_Check(number) ? PyLong_AsDouble(number) : PyFloat_AsDouble(number);
}

static int as_sizes(PyObject *tuple, const Program *p, float *sizes) {
    if (!fits(PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == p->sizes)) return 0;
    for (int j = 0; j < p->sizes; j++) sizes[j] = number_of(PyTuple_GET_ITEM(tuple, j));
    return !PyErr_Occurred();
}

typedef struct {
    PyObject_HEAD
    Program program;
} ProgramObject;

static int load(Program *p, PyObject *arguments) {
    PyObject *steps, *outputs, *places, *stored, *memory;
    if (!PyArg_ParseTuple(arguments, "iiiiiiiiiOOOOO", &p->count, &p->distinct, &p->columns,
                          &p->given, &p->sizes, &p->slot_count, &p->output_count, &p->step_count,
                          &p->shared_steps, &steps, &outputs, &places, &stored, &memory))
        return 0;
    if (!fits(p->sizes <= MOST_SIZES) ||
        !(p->steps = copy_of(steps, p->step_count * sizeof(Step) / 4)) ||
        !(p->outputs = copy_of(outputs, p->output_count)) ||
        !(p->places = copy_of(places, p->count)) ||
        !(p->stored = copy_of(stored, ceil_div(p->distinct, CHUNK) * CHUNK * p->columns)) ||
        !(p->memory = copy_of(memory, p->slot_count * CHUNK)) ||
        !(p->slots = aligned(p->slot_count * sizeof(float *))))
        return 0;
    for (int j = 0; j < p->slot_count; j++) p->slots[j] = p->memory[j];
    return 1;
}

static PyObject *program_new(PyTypeObject *type, PyObject *given, PyObject *Py_UNUSED(keywords)) {
    ProgramObject *self = (ProgramObject *)type->tp_alloc(type, 0);
    if (self && !load(&self->program, given)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void program_free(ProgramObject *self) {
    Program *p = &self->program;
    free(p->steps), free(p->outputs), free(p->places);
    free(p->stored), free(p->memory), free(p->slots);
    Py_TYPE(self)->tp_free(self);
}

/* The `first` columns, and then the rest from a list that has each candidate's as bytes. */
static float *with_packed(Array first, PyObject *packed, int height) {
    const Py_ssize_t width = PyList_GET_SIZE(packed), rest = height - first.count / width;
    if (!fits(first.count % width == 0 && rest >= 0)) return NULL;
    float *columns = PyMem_New(float, height * width);
    if (!columns) return (float *)PyErr_NoMemory();
    if (first.count) memcpy(columns, first.data, first.count * sizeof(float));
    for (Py_ssize_t i = 0; i < width; i++) {
        PyObject *row = PyList_GET_ITEM(packed, i);
        if (!fits(PyBytes_Check(row) && PyBytes_GET_SIZE(row) == 4 * rest))
            return PyMem_Free(columns), NULL;
        for (Py_ssize_t j = 0; j < rest; j++)
            memcpy(columns + first.count + j * width + i, PyBytes_AS_STRING(row) + 4 * j, 4);
    }
    return columns;
}

static PyObject *program_run(ProgramObject *self, PyObject *const *given, Py_ssize_t count) {
    const Program *p = &self->program;
    Array rows, columns, results;
    float sizes[MOST_SIZES], *joined = NULL;
    if (!fits(count == 3 || count == 4) || !as_sizes(given[0], p, sizes) ||
        !as_rows(given[1], p->count, &rows) || !as_array(given[2], 4, &columns))
        return NULL;
    Py_ssize_t width = rows.data ? rows.count : p->count;
    if (count == 4) {
        if (!fits(PyList_Check(given[3]) && PyList_GET_SIZE(given[3])) ||
            !fits(!rows.data && !p->columns) ||
            !(joined = with_packed(columns, given[3], p->given)))
            return NULL;
        width = PyList_GET_SIZE(given[3]), columns = (Array){joined, p->given * width};
    }
    PyObject *result = NULL;
    if (fits(columns.count == p->given * width))
        result = new_array(p->output_count, width, float32, &results);
    if (result) widest.run(p, sizes, rows.data, columns.data, width, results.data);
    PyMem_Free(joined);
    return result;
}

TYPE(program, ProgramObject, "Program", METHOD("run", program_run));

#define LONGEST_SHORTLIST 64

/* `Shortlist.top` of shortlist.py, after the arguments of that class. It makes no numpy array,
 * since those would take a fifth of the lookup. */
static PyObject *shortlist_top(PyObject *Py_UNUSED(module), PyObject *const *given,
                               Py_ssize_t count) {
    if (!fits(count == 9 && Py_IS_TYPE(given[0], &program_type) &&
              Py_IS_TYPE(given[1], &program_type) && Py_IS_TYPE(given[2], &corrections_type) &&
              Py_IS_TYPE(given[3], &answers_type)))
        return NULL;
    const Program *of_times = &((ProgramObject *)given[0])->program;
    const Program *of_inputs = &((ProgramObject *)given[1])->program;
    const Corrections *all = &((CorrectionsObject *)given[2])->all;
    const Answers *answers = (Answers *)given[3];
    const int32_t candidates = of_times->count;
    int64_t length, finalists, wanted, rows[LONGEST_SHORTLIST];
    float sizes[MOST_SIZES], inputs[(1 + MOST_WIDTH) * LONGEST_SHORTLIST];
    float estimates[2 * LONGEST_SHORTLIST];
    int32_t *scratch = NULL, found;
    Pick *picks;
    if (!as_count(given[4], &length) || !as_count(given[5], &finalists) ||
        !as_count(given[7], &wanted) || !as_sizes(given[8], of_times, sizes) ||
        !fits(length <= LONGEST_SHORTLIST && !of_times->given && !of_inputs->given &&
              of_inputs->sizes == of_times->sizes && of_times->output_count == 1 &&
              of_inputs->output_count == 1 + all->each->shape.shared + all->each->shape.own &&
              (!all->count || all->each->candidates == candidates) &&
              of_inputs->count == candidates && PyTuple_GET_SIZE(answers->candidates) == candidates) ||
        !(picks = new_picks(candidates, &scratch)))
        return NULL;

    float *times = (float *)(scratch + candidates);
    widest.run(of_times, sizes, NULL, NULL, candidates, times);
    widest.select(times, candidates, Py_MIN(length, candidates), 1, scratch, picks, &found);
    length = Py_MIN(length, found);
    for (int i = 0; i < length; i++) rows[i] = picks[i].row;
    PyMem_Free(picks);

    widest.run(of_inputs, sizes, rows, NULL, length, inputs);
    if (!(picks = corrected_finalists(all, inputs, rows, length, finalists, estimates, &found)))
        return NULL;
    for (Pick *pick = picks; pick < picks + found; pick++) {
        const int32_t place = pick->row;
        *pick = (Pick){key_of(estimates[place], place), rows[place], estimates[length + place]};
    }
    sort_picks(picks, found);
    PyObject *best = new_answer(answers, picks, Py_MIN(wanted, found), given[6], 1);
    PyMem_Free(picks);
    return best;
}

/* Takes the nodes, each tree's root, each forest's first tree, the wanted forests and the bins. */
static PyObject *forest_sums(PyObject *Py_UNUSED(module), PyObject *const *given,
                             Py_ssize_t count) {
    Array nodes, roots, firsts, which, row, sums;
    uint8_t bins[256] = {0};
    if (!fits(count == 5) || !as_array(given[0], sizeof(Node), &nodes) ||
        !as_array(given[1], 8, &roots) || !as_rows(given[2], roots.count + 1, &firsts) ||
        !fits(firsts.count) || !as_rows(given[3], firsts.count - 1, &which) ||
        !as_array(given[4], 1, &row) || !fits(row.data && row.count <= 256))
        return NULL;
    memcpy(bins, row.data, row.count);
    PyObject *result = new_array(1, which.count, int64, &sums);
    for (Py_ssize_t i = 0; result && i < which.count; i++) {
        const int64_t *first = (int64_t *)firsts.data + ((int64_t *)which.data)[i];
        ((int64_t *)sums.data)[i] =
            sum_of_trees(nodes.data, (int64_t *)roots.data + first[0], first[1] - first[0], bins);
    }
    return result;
}

static PyObject *load_of(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    int64_t sizes[4];
    double load[2 + 2 * HEIGHTS];
    for (int at = 0; at < 4; at++)
        if (!fits(count == 4) || !as_count(given[at], &sizes[at])) return NULL;
    uniform_load(sizes[0], sizes[1], sizes[2], sizes[3], load);
    PyObject *result = PyTuple_New(Py_ARRAY_LENGTH(load));
    for (size_t at = 0; result && at < Py_ARRAY_LENGTH(load); at++) {
        PyObject *value = PyFloat_FromDouble(load[at]);
        if (value) PyTuple_SET_ITEM(result, at, value);
        else Py_CLEAR(result);
    }
    return result;
}
