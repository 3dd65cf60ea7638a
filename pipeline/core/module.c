/* The Python module. It checks that a plan stays inside the memory that it was given, and then lets go of the GIL. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <errno.h>

#include "core.h"

#define LIMIT ((int64_t)1 << 48) /* no sum of a few such numbers overflows */
#define LARGE_BYTES (2 << 20)    /* more than this will have left the cache when it is read */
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
    if (c->work == BYTES) return c->stored_size == c->out_size;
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

/* From the runs of the first axis alone, which is enough to pass over most chunks of a shard at a glance. */
static void bound_chunks(Target *target, const Layout *layout) {
    int64_t low = INT64_MAX, high = INT64_MIN, inner = 1;
    const Axis *first = &layout->axes[0];
    for (const Run *run = target->runs[0]; run < target->runs[0] + target->run_counts[0]; run++)
        reach(run->start, run->step, run->count, &low, &high);
    for (int axis = 1; axis < layout->axis_count; axis++) inner *= layout->axes[axis].grid;
    low -= first->origin, high -= first->origin;
    low = low < 0 ? 0 : low / first->chunk, high = high < 0 ? 0 : high / first->chunk;
    target->first_chunk = (low < first->grid ? low : first->grid) * inner;
    target->last_chunk = (high < first->grid ? high + 1 : first->grid) * inner - 1;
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
            !within(span->size, 1, chunk_bytes - span->first) || (span->first | span->size) & (item_size - 1))
            return false;
    return !(item_size & (item_size - 1));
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
    if (!is_aligned(&held[RUNS]) || !is_aligned(&held[MARKERS]) || !is_aligned(&held[FIGURES]) || !conversion_is_sound(c) ||
        !runs_are_sound(target, layout->axis_count, &held[RUNS], &held[OUT], figure_rows))
        return refuse();
    bound_chunks(target, layout);
    return true;
}

static PyObject *select_spans(const Wish *wish, const Span *spans, int64_t count) {
    PyObject *result = PyByteArray_FromStringAndSize(NULL, count * sizeof(Span));
    if (!result) return NULL;
    Span *wanted = (Span *)PyByteArray_AsString(result);
    int64_t found = 0;
    for (const Span *span = spans; span < spans + count; span++)
        if (is_wanted(wish, span)) wanted[found++] = *span;
    if (PyByteArray_Resize(result, found * sizeof(Span))) Py_CLEAR(result);
    return result;
}

static PyObject *decode_spans(const Wish *wish, const Source *source, const Span *spans, int64_t count) {
    Workspace *workspace = workspace_take();
    if (!workspace) return PyErr_NoMemory();
    bool is_brief = source->bytes && count == 1 && spans->size < BRIEF_BYTES, overflowed = false;
    for (int64_t t = 0; t < wish->target_count; t++) wish->targets[t].conversion.overflowed = &overflowed;
    PyThreadState *thread = is_brief ? NULL : PyEval_SaveThread();
    const char *problem = NULL;
    int64_t done = 0;
    for (; done < count; done++)
        if (is_wanted(wish, &spans[done]) && (problem = decode(workspace, wish, source, &spans[done]))) break;
    int cause = errno;
    finish_copies();
    if (thread) PyEval_RestoreThread(thread);
    workspace_return(workspace);
    errno = cause;
    if (problem == SYSTEM_ERROR) return PyErr_SetFromErrno(PyExc_OSError);
    if (problem) return Py_BuildValue("(Ls)", (long long)done, problem);
    return overflowed ? PyErr_Format(PyExc_OverflowError, "a value is too large for float16") : Py_NewRef(Py_None);
}

/* Decodes the spans that the targets want; or, without a source, returns those spans. */
static PyObject *carry_out(const Source *source, const Py_buffer *table, PyObject *given_layout, PyObject *given_targets) {
    enum { AXES, FILL, BUFFERS };
    Py_buffer own[BUFFERS] = {0};
    Layout layout;
    if (!PyArg_Parse(given_layout, "(y*iy*)", &own[AXES], &layout.flags, &own[FILL])) return NULL;
    const Span *spans = table->buf;
    int64_t axis_count = own[AXES].len / sizeof(Axis), span_count = table->len / sizeof(Span);
    layout.axes = own[AXES].buf, layout.axis_count = (int)axis_count;
    layout.fill = own[FILL].buf, layout.item_size = own[FILL].len;
    Py_ssize_t count = PyTuple_Size(given_targets), parsed = 0;
    Target *targets = PyMem_Calloc(count, sizeof *targets);
    Py_buffer *held = PyMem_Calloc(count * BUFFERS_A_TARGET, sizeof *held);
    PyObject *result = NULL;
    if (!targets || !held) {
        PyErr_NoMemory();
    } else if (!is_aligned(table) || !is_aligned(&own[AXES]) || !within(axis_count, 1, MOST_AXES) ||
               !within(layout.item_size, 1, LARGEST_ITEM) || !spans_are_sound(&layout, spans, span_count)) {
        refuse();
    } else {
        while (parsed < count &&
               parse_target(PyTuple_GetItem(given_targets, parsed), &layout, &targets[parsed], &held[parsed * BUFFERS_A_TARGET]))
            parsed++;
        Wish wish = {layout, targets, count};
        if (parsed == count) result = source ? decode_spans(&wish, source, spans, span_count) : select_spans(&wish, spans, span_count);
        release(held, count * BUFFERS_A_TARGET);
    }
    PyMem_Free(targets);
    PyMem_Free(held);
    release(own, BUFFERS);
    return result;
}

static PyObject *module_select(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer spans;
    PyObject *layout, *targets;
    if (!PyArg_ParseTuple(arguments, "y*OO!", &spans, &layout, &PyTuple_Type, &targets)) return NULL;
    PyObject *result = carry_out(NULL, &spans, layout, targets);
    PyBuffer_Release(&spans);
    return result;
}

static PyObject *module_decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer spans, bytes = {0};
    PyObject *stored, *layout, *targets, *result = NULL;
    long long base;
    if (!PyArg_ParseTuple(arguments, "OLy*OO!", &stored, &base, &spans, &layout, &PyTuple_Type, &targets)) return NULL;
    Source source = {.length = LIMIT};
    if (PyLong_Check(stored))
        source.descriptor = (int)PyLong_AsLong(stored);
    else if (!PyObject_GetBuffer(stored, &bytes, PyBUF_SIMPLE))
        source = (Source){.bytes = bytes.len ? bytes.buf : "", .base = base, .length = bytes.len};
    if (!PyErr_Occurred()) result = within(base, 0, LIMIT) ? carry_out(&source, &spans, layout, targets) : refuse();
    PyBuffer_Release(&spans);
    PyBuffer_Release(&bytes);
    return result;
}

enum { POOL, SHAPE, BATCH, ORIGINS, BUFFERS_A_COPY = ORIGINS + MOST_AXES };

/* `shape` has each axis's length and number of runs, and then all the runs. */
static bool samples_are_sound(Samples *samples, const Py_buffer *held, int64_t first, int64_t stop) {
    int64_t left = held[SHAPE].len / 16 - samples->axis_count, items = 1, sample_bytes = 1;
    if (!is_aligned(&held[SHAPE]) || left < 1 || !within(stop, 0, LIMIT) || !within(first, 0, stop)) return false;
    const int64_t *described = held[SHAPE].buf, *run = described + 2 * samples->axis_count;
    for (int axis = 0; axis < samples->axis_count; axis++) {
        const Py_buffer *origins = &held[ORIGINS + axis];
        int64_t length = described[2 * axis], run_count = described[2 * axis + 1], steps = 0;
        samples->lengths[axis] = length, samples->run_counts[axis] = run_count, samples->runs[axis] = run;
        if (length < 1 || !multiply(&items, length) || !within(run_count, 1, left)) return false;
        for (; run_count--; run += 2, left--)
            if (!within(run[1], 1, LIMIT) || (steps += run[1]) > LIMIT) return false;
        if (!multiply(&sample_bytes, steps) || (origins->obj && (!is_aligned(origins) || origins->len / 8 < stop))) return false;
        samples->origins[axis] = origins->obj ? (const int64_t *)origins->buf + first : NULL;
    }
    samples->item_size = held[POOL].len / items;
    if (!samples->item_size || !multiply(&sample_bytes, samples->item_size) || held[BATCH].len / sample_bytes < stop) return false;
    samples->pool = held[POOL].buf, samples->out = (char *)held[BATCH].buf + first * sample_bytes, samples->count = stop - first;
    return true;
}

/* Returns false with an exception set. The caller releases `held` either way, as far as `*used` says. */
static bool parse_copy(PyObject *given, int64_t first, int64_t stop, Samples *samples, Py_buffer *held, Py_ssize_t *used) {
    PyObject *origins;
    if (!PyArg_Parse(given, "(y*y*O!w*)", &held[POOL], &held[SHAPE], &PyList_Type, &origins, &held[BATCH])) return false;
    *used += ORIGINS;
    if (!within(PyList_Size(origins), 1, MOST_AXES)) return refuse();
    samples->axis_count = (int)PyList_Size(origins);
    for (int axis = 0; axis < samples->axis_count; axis++, ++*used) {
        PyObject *along = PyList_GetItem(origins, axis);
        held[ORIGINS + axis].obj = NULL;
        if (!along || (along != Py_None && PyObject_GetBuffer(along, &held[ORIGINS + axis], PyBUF_SIMPLE))) return false;
    }
    return samples_are_sound(samples, held, first, stop) || refuse();
}

static PyObject *module_gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *copies, *result = NULL;
    long long first, stop;
    if (!PyArg_ParseTuple(arguments, "O!LL", &PyTuple_Type, &copies, &first, &stop)) return NULL;
    Py_ssize_t count = PyTuple_Size(copies), parsed = 0, used = 0;
    Samples *samples = PyMem_Malloc(count * sizeof *samples);
    Py_buffer *held = PyMem_Malloc(count * BUFFERS_A_COPY * sizeof *held);
    int64_t batch_bytes = 0;
    if (!samples || !held) PyErr_NoMemory();
    for (; !PyErr_Occurred() && parsed < count; parsed++) {
        Py_buffer *own = held + used;
        if (parse_copy(PyTuple_GetItem(copies, parsed), first, stop, &samples[parsed], own, &used)) batch_bytes += own[BATCH].len;
    }
    if (!PyErr_Occurred()) {
        PyThreadState *thread = batch_bytes < BRIEF_BYTES ? NULL : PyEval_SaveThread();
        for (Py_ssize_t i = 0; i < count; i++) gather(&samples[i], batch_bytes > LARGE_BYTES);
        finish_copies();
        if (thread) PyEval_RestoreThread(thread);
        result = Py_NewRef(Py_None);
    }
    release(held, used);
    PyMem_Free(samples);
    PyMem_Free(held);
    return result;
}

static PyMethodDef methods[] = {
    {"decode", module_decode, METH_VARARGS, "As `decode` in interpreter.py."},
    {"select", module_select, METH_VARARGS, "As `select` in interpreter.py."},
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
