/* `GemmTable`, the compiled lookup among tilecast's GEMM kernels. GemmCostTable is its caller. */

typedef struct {
    PyObject_HEAD
    Candidates all;
    /* These own the corrections' arrays, and build the answer. */
    CorrectionsObject *corrections;
    Answers *answers;
} Table;

static int read_sizes(PyObject *key, PyObject *count, Problem *p, int64_t *last) {
    if (!fits(PyTuple_Check(key) && PyTuple_GET_SIZE(key) >= 6)) return 0;
    PyObject *const *parts = &PyTuple_GET_ITEM(key, 0);
    PyObject *given[] = {parts[0], parts[1], parts[2], parts[5], count};
    int64_t *targets[] = {&p->m, &p->n, &p->k, &p->batch, last};
    for (int i = 0; i < 5; i++) {
        *targets[i] = PyLong_AsLongLong(given[i]);
        if (*targets[i] < (i < 4)) return PyErr_Occurred() ? 0 : refuse("a size is too small");
    }
    return 1;
}

/* Both methods take a Gemm, whose key is (m, n, k, dtype, layout, batch, ...), and a count. */
static int parse(PyObject *const *arguments, Py_ssize_t given, Problem *p, int64_t *last) {
    PyObject *key = fits(given == 2) ? PyObject_GetAttr(arguments[0], cache_key) : NULL;
    const int is_read = key && read_sizes(key, arguments[1], p, last);
    Py_XDECREF(key);
    return is_read;
}

/* The caller frees `ranking->picks`. */
static int ranked(const Candidates *all, const Problem *p, int64_t wanted, Ranking *ranking) {
    size_t room = (all->count / CHUNK + 1) * CHUNK;
    if (!(ranking->picks = new_picks(room, &ranking->rows))) return 0;
    ranking->times = (float *)(ranking->rows + room);
    widest.rank(all, p, (int32_t)Py_MIN(wanted, all->count), ranking);
    return 1;
}

static PyObject *table_top(Table *table, PyObject *const *arguments, Py_ssize_t given) {
    Problem problem;
    Ranking ranking;
    int64_t wanted;
    if (!parse(arguments, given, &problem, &wanted)) return NULL;
    if (!ranked(&table->all, &problem, wanted, &ranking)) return NULL;
    int64_t size = Py_MIN(wanted, ranking.found);
    PyObject *best = new_answer(table->answers, ranking.picks, size, arguments[0], 1);
    PyMem_Free(ranking.picks);
    return best;
}

static PyObject *table_predict(Table *table, PyObject *const *arguments, Py_ssize_t given) {
    Problem problem;
    Ranking ranking;
    int64_t row;
    if (!parse(arguments, given, &problem, &row)) return NULL;
    if (row >= table->all.count) return PyErr_SetString(PyExc_IndexError, "no such row"), NULL;
    if (!ranked(&table->all, &problem, 0, &ranking)) return NULL;
    float time = time_past_shortlist(&ranking, (int32_t)row);
    float uncertainty = table->all.corrections.uncertainty;
    for (const Pick *pick = ranking.picks; pick < ranking.picks + ranking.found; pick++)
        if (pick->row == row) time = time_of(*pick), uncertainty = pick->uncertainty;
    PyMem_Free(ranking.picks);
    return Py_BuildValue("ff", time, uncertainty);
}

static int fill(Candidates *all, Py_buffer *columns, Py_buffer *device, Py_buffer *rules) {
    Py_ssize_t count = rules->len / sizeof(Rule), chunks = ceil_div(count, CHUNK);
    if (rules->len % sizeof(Rule) || device->len != sizeof(Device) || count > INT32_MAX / 4 ||
        columns->len != (Py_ssize_t)(count * COLUMNS * sizeof(float)))
        return out_of_date();
    all->count = (int32_t)count;
    if (!(all->chunks = aligned(chunks * sizeof(Chunk))) ||
        !(all->by_row = aligned(chunks * CHUNK * sizeof *all->by_row)) ||
        !(all->rules = aligned(rules->len)))
        return 0;
    memcpy(&all->device, device->buf, sizeof(Device));
    memcpy(all->rules, rules->buf, rules->len);
    /* The last chunk is padded with the last candidate. */
    for (Py_ssize_t row = 0; row < chunks * CHUNK; row++)
        for (int name = 0; name < COLUMNS; name++)
            all->by_row[row][name] = all->chunks[row / CHUNK].column[name][row % CHUNK] =
                ((const float *)columns->buf)[name * count + Py_MIN(row, count - 1)];
    all->is_plain = 1;
    for (Py_ssize_t row = 0; row < count; row++)
        all->is_plain &= is_plain(all->chunks + row / CHUNK, row % CHUNK);
    return 1;
}

static int suits(const Table *table) {
    const Corrections *all = &table->all.corrections;
    for (const Correction *c = all->each; c < all->each + all->count; c++)
        if (c->shape.shared != PROBLEM_FEATURES || c->shape.own != SCHEDULE_FEATURES ||
            c->candidates != table->all.count)
            return out_of_date();
    return PyTuple_GET_SIZE(table->answers->candidates) == table->all.count || out_of_date();
}

static PyObject *table_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Py_buffer columns, device, rules;
    PyObject *corrections, *answers;
    Limits limits;
    if (!PyArg_ParseTuple(arguments, "y*y*y*(LL)O!O!", &columns, &device, &rules,
                          &limits.partial_sum_bytes, &limits.max_workspace_bytes,
                          &corrections_type, &corrections, &answers_type, &answers))
        return NULL;
    Table *table = (Table *)type->tp_alloc(type, 0);
    if (table) {
        table->corrections = (CorrectionsObject *)Py_NewRef(corrections);
        table->answers = (Answers *)Py_NewRef(answers);
        table->all.limits = limits, table->all.corrections = table->corrections->all;
        if (!fill(&table->all, &columns, &device, &rules) || !suits(table)) Py_CLEAR(table);
    }
    PyBuffer_Release(&columns);
    PyBuffer_Release(&device);
    PyBuffer_Release(&rules);
    return (PyObject *)table;
}

static void table_free(Table *table) {
    free(table->all.chunks), free(table->all.by_row), free(table->all.rules);
    Py_XDECREF(table->corrections);
    Py_XDECREF(table->answers);
    Py_TYPE(table)->tp_free(table);
}

TYPE(table, Table, "GemmTable", METHOD("top", table_top), METHOD("predict", table_predict));
