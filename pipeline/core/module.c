/* The Python module. It checks that a plan stays inside the memory that it was given, and then lets go of the GIL. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <errno.h>

#include "core.h"

#define LIMIT ((int64_t)1 << 48) /* no sum of a few such numbers overflows */
#define LARGE_BYTES (4 << 20)    /* more than this will have left the cache when it is read */
#define BRIEF_BYTES (32 << 10)   /* less is copied sooner than the GIL is regained */

static const int64_t SIZES[TYPE_COUNT] = {0, 1, 1, 2, 2, 4, 4, 8, 8, 2, 4, 8, 2};

static bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

static bool multiply(int64_t *product, int64_t factor) {
    return !__builtin_mul_overflow(*product, factor, product) && within(*product, -LIMIT, LIMIT);
}

/* Widens `low` and `high` to hold `count` places, `step` apart. */
static bool reach(int64_t first, int64_t step, int64_t count, int64_t *low, int64_t *high) {
    int64_t distance = step;
    if (!within(first, -LIMIT, LIMIT) || !within(step, -LIMIT, LIMIT) || !multiply(&distance, count - 1)) return false;
    int64_t least = first + (distance < 0 ? distance : 0), most = first + (distance > 0 ? distance : 0);
    *low = least < *low ? least : *low;
    *high = most > *high ? most : *high;
    return true;
}

static bool conversion_is_sound(const Conversion *c) {
    if (c->work == BYTES) return within(c->stored_size, 1, 16) && c->stored_size == c->out_size;
    bool to_float = c->out == F2 || c->out == BF2 || c->out == F4 || c->out == F8;
    bool only_widens = !c->figures && !c->marker_count && c->scale == 1 && c->offset == 0 && c->work == F8 &&
                       ((c->out == I4 && c->stored <= I4) || (c->out == I8 && c->stored <= U4));
    return within(c->stored, I1, F8) && (c->work == F4 || c->work == F8) && (to_float || only_widens) &&
           c->stored_size == SIZES[c->stored] && c->out_size == SIZES[c->out];
}

static bool is_aligned(const Py_buffer *table) { return !table->len || (uintptr_t)table->buf % 8 == 0; }

/* Finds each axis's runs. The places that they reach are sums of one term an axis, so their extremes are too. */
static bool runs_are_sound(Target *target, int axis_count, const Py_buffer *runs, const Py_buffer *out, int64_t figure_rows) {
    if (runs->len < 8 * axis_count) return false;
    int64_t left = (runs->len - 8 * axis_count) / sizeof(Run), out_low = 0, out_high = 0, figure_low = 0, figure_high = 0;
    target->run_counts = runs->buf;
    const Run *run = (const Run *)(target->run_counts + axis_count);
    for (int axis = 0; axis < axis_count; axis++) {
        int64_t count = target->run_counts[axis], unused = 0;
        int64_t low = INT64_MAX, high = INT64_MIN, first = INT64_MAX, last = INT64_MIN;
        if (!within(count, 1, left)) return false;
        target->runs[axis] = run;
        left -= count;
        for (; count--; run++)
            if (!within(run->count, 1, LIMIT) || run->step < 1 || !reach(run->start, run->step, run->count, &unused, &unused) ||
                !reach(run->out, run->out_step, run->count, &low, &high) ||
                !reach(run->figure, run->figure_step, run->count, &first, &last))
                return false;
        out_low += low, out_high += high, figure_low += first, figure_high += last;
    }
    int64_t begin = 0, end = out->itemsize;
    for (int axis = 0; axis < out->ndim; axis++)
        *(out->strides[axis] < 0 ? &begin : &end) += out->strides[axis] * (out->shape[axis] - 1);
    bool has_figures = !target->conversion.figures || (figure_low >= 0 && figure_high < figure_rows);
    return has_figures && out->len && begin <= out_low && out_high + target->conversion.out_size <= end;
}

static bool spans_are_sound(const Layout *layout, const Span *spans, int64_t count) {
    int64_t item_size = layout->item_size, chunk_bytes = item_size, chunks = 1;
    for (int axis = 0; axis < layout->axis_count; axis++) {
        const Axis *own = &layout->axes[axis];
        int64_t length = own->chunk;
        if (own->chunk < 1 || own->grid < 1 || !within(own->origin, 0, LIMIT) || !multiply(&length, own->grid) ||
            !multiply(&chunk_bytes, own->chunk) || !multiply(&chunks, own->grid))
            return false;
    }
    for (const Span *span = spans; span < spans + count; span++)
        if (!within(span->chunk, 0, chunks - 1) || !within(span->first, 0, chunk_bytes) ||
            !within(span->size, 1, chunk_bytes - span->first) || span->first % item_size || span->size % item_size)
            return false;
    return true;
}

static PyObject *refuse(void) {
    PyErr_SetString(PyExc_IndexError, "the plan does not fit the memory that it was given");
    return NULL;
}

static void release(Py_buffer *buffers, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
}

enum { RUNS, OUT, MARKERS, FIGURES, BUFFERS_A_TARGET };

/* Returns false with an exception set. The caller releases `held` either way. */
static bool parse_target(PyObject *given, const Layout *layout, Target *target, Py_buffer *held) {
    Conversion *c = &target->conversion;
    PyObject *out;
    int stored, work, out_type;
    if (!PyArg_Parse(given, "(y*Oiiiddy*y*)", &held[RUNS], &out, &stored, &work, &out_type, &c->scale, &c->offset,
                     &held[MARKERS], &held[FIGURES]) ||
        PyObject_GetBuffer(out, &held[OUT], PyBUF_STRIDES | PyBUF_WRITABLE))
        return false;
    c->stored = stored, c->work = work, c->out = out_type;
    c->stored_size = layout->item_size, c->out_size = held[OUT].itemsize;
    c->markers = held[MARKERS].buf, c->marker_count = held[MARKERS].len / sizeof(double);
    c->figures = held[FIGURES].len ? held[FIGURES].buf : NULL;
    target->out = held[OUT].buf, target->out_is_large = held[OUT].len > LARGE_BYTES;
    int64_t figure_rows = held[FIGURES].len / (c->work == F4 ? 12 : 24);
    return (is_aligned(&held[RUNS]) && is_aligned(&held[MARKERS]) && is_aligned(&held[FIGURES]) && conversion_is_sound(c) &&
            runs_are_sound(target, layout->axis_count, &held[RUNS], &held[OUT], figure_rows)) ||
           refuse();
}

static PyObject *decode_spans(const Layout *layout, const Source *source, const Span *spans, int64_t count, Target *targets,
                              Py_ssize_t target_count) {
    Workspace *workspace = workspace_take();
    if (!workspace) return PyErr_NoMemory();
    bool is_brief = source->bytes && count == 1 && spans->size < BRIEF_BYTES, overflowed = false;
    for (Py_ssize_t t = 0; t < target_count; t++) targets[t].conversion.overflowed = &overflowed;
    PyThreadState *thread = is_brief ? NULL : PyEval_SaveThread();
    const char *problem = NULL, *values;
    int64_t done = 0;
    for (; done < count && !(problem = decode(workspace, layout, source, &spans[done], &values)); done++)
        for (Py_ssize_t t = 0; t < target_count; t++) scatter(layout, &targets[t], &spans[done], values);
    int cause = errno;
    finish_copies();
    if (thread) PyEval_RestoreThread(thread);
    workspace_return(workspace);
    errno = cause;
    if (problem == SYSTEM_ERROR) return PyErr_SetFromErrno(PyExc_OSError);
    if (problem) return Py_BuildValue("(Ls)", (long long)done, problem);
    return overflowed ? PyErr_Format(PyExc_OverflowError, "a value is too large for float16") : Py_NewRef(Py_None);
}

static PyObject *decode_for(PyObject *given, const Layout *layout, const Source *source, const Py_buffer *spans) {
    Py_ssize_t count = PyTuple_Size(given), parsed = 0;
    Target *targets = PyMem_Calloc(count, sizeof *targets);
    Py_buffer *held = PyMem_Calloc(count * BUFFERS_A_TARGET, sizeof *held);
    PyObject *result = NULL;
    if (targets && held) {
        while (parsed < count &&
               parse_target(PyTuple_GetItem(given, parsed), layout, &targets[parsed], &held[parsed * BUFFERS_A_TARGET]))
            parsed++;
        if (parsed == count) result = decode_spans(layout, source, spans->buf, spans->len / sizeof(Span), targets, count);
        release(held, count * BUFFERS_A_TARGET);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(targets);
    PyMem_Free(held);
    return result;
}

static PyObject *module_decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { SPANS, AXES, FILL, STORED, BUFFERS };
    Py_buffer held[BUFFERS] = {0};
    PyObject *stored, *targets, *result = NULL;
    long long base;
    Layout layout;
    if (!PyArg_ParseTuple(arguments, "OLy*(y*iy*)O!", &stored, &base, &held[SPANS], &held[AXES], &layout.flags, &held[FILL],
                          &PyTuple_Type, &targets))
        return NULL;
    Source source = {.length = LIMIT};
    if (PyLong_Check(stored))
        source.descriptor = (int)PyLong_AsLong(stored);
    else if (!PyObject_GetBuffer(stored, &held[STORED], PyBUF_SIMPLE))
        source = (Source){.bytes = held[STORED].len ? held[STORED].buf : "", .base = base, .length = held[STORED].len};
    if (!PyErr_Occurred()) {
        int64_t axis_count = held[AXES].len / sizeof(Axis);
        layout.axes = held[AXES].buf, layout.axis_count = (int)axis_count;
        layout.fill = held[FILL].buf, layout.item_size = held[FILL].len;
        bool is_sound = is_aligned(&held[SPANS]) && is_aligned(&held[AXES]) && within(base, 0, LIMIT) &&
                        within(axis_count, 1, MOST_AXES) && within(layout.item_size, 1, 16) &&
                        spans_are_sound(&layout, held[SPANS].buf, held[SPANS].len / sizeof(Span));
        result = is_sound ? decode_for(targets, &layout, &source, &held[SPANS]) : refuse();
    }
    release(held, BUFFERS);
    return result;
}

/* `shape` has each axis's length and number of runs, and then all the runs. */
static PyObject *gather_samples(Samples *samples, const Py_buffer *pool, const Py_buffer *shape, const Py_buffer *origins,
                                int64_t first, const Py_buffer *out, bool out_is_large) {
    int64_t left = shape->len / 16 - samples->axis_count, items = 1, sample_bytes = 1;
    if (!is_aligned(shape) || left < 1 || !within(first, 0, LIMIT)) return refuse();
    const int64_t *described = shape->buf, *run = described + 2 * samples->axis_count;
    for (int axis = 0; axis < samples->axis_count; axis++) {
        int64_t length = described[2 * axis], run_count = described[2 * axis + 1], steps = 0;
        samples->lengths[axis] = length, samples->run_counts[axis] = run_count, samples->runs[axis] = run;
        if (length < 1 || !multiply(&items, length) || !within(run_count, 1, left)) return refuse();
        for (; run_count--; run += 2, left--)
            if (!within(run[1], 1, LIMIT) || (steps += run[1]) > LIMIT) return refuse();
        if (!multiply(&sample_bytes, steps)) return refuse();
    }
    samples->item_size = pool->len / items;
    if (!samples->item_size || !multiply(&sample_bytes, samples->item_size) || out->len % sample_bytes) return refuse();
    int64_t count = out->len / sample_bytes;
    for (int axis = 0; axis < samples->axis_count; axis++) {
        if (origins[axis].obj && (!is_aligned(&origins[axis]) || origins[axis].len / 8 < first + count)) return refuse();
        samples->origins[axis] = origins[axis].obj ? (const int64_t *)origins[axis].buf + first : NULL;
    }
    PyThreadState *thread = out->len < BRIEF_BYTES ? NULL : PyEval_SaveThread();
    gather(pool->buf, samples, count, out->buf, out_is_large);
    finish_copies();
    if (thread) PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

static PyObject *module_gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { POOL, SHAPE, BATCH, ORIGINS };
    Py_buffer held[ORIGINS + MOST_AXES] = {0};
    PyObject *origins, *result = NULL;
    long long first;
    int out_is_large;
    if (!PyArg_ParseTuple(arguments, "y*y*O!Lw*p", &held[POOL], &held[SHAPE], &PyList_Type, &origins, &first, &held[BATCH],
                          &out_is_large))
        return NULL;
    Samples samples = {.axis_count = within(PyList_Size(origins), 1, MOST_AXES) ? (int)PyList_Size(origins) : 0};
    if (!samples.axis_count) refuse();
    for (int axis = 0; axis < samples.axis_count && !PyErr_Occurred(); axis++) {
        PyObject *along = PyList_GetItem(origins, axis);
        if (along && along != Py_None) PyObject_GetBuffer(along, &held[ORIGINS + axis], PyBUF_SIMPLE);
    }
    if (!PyErr_Occurred())
        result = gather_samples(&samples, &held[POOL], &held[SHAPE], &held[ORIGINS], first, &held[BATCH], out_is_large);
    release(held, ORIGINS + samples.axis_count);
    return result;
}

static PyMethodDef methods[] = {
    {"decode", module_decode, METH_VARARGS, "As `decode` in interpreter.py."},
    {"gather", module_gather, METH_VARARGS, "As `gather` in interpreter.py."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__compiled(void) {
    crc_prepare();
    convert_prepare();
    decode_prepare();
    return PyModule_Create(&definition);
}
