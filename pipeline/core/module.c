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

/* Finds each axis's runs. The places that they reach are sums of one term an axis, so their extremes are too. */
static bool runs_are_sound(Plan *plan, const Py_buffer *runs, const Py_buffer *out, int64_t figure_rows) {
    int64_t left = runs->len / sizeof(Run), out_low = 0, out_high = 0, figure_low = 0, figure_high = 0;
    const Run *run = runs->buf;
    for (int axis = 0; axis < plan->axis_count; axis++) {
        int64_t count = plan->axes[axis].runs, unused = 0;
        int64_t low = INT64_MAX, high = INT64_MIN, first = INT64_MAX, last = INT64_MIN;
        if (!within(count, 1, left)) return false;
        plan->runs[axis] = run;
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
    bool has_figures = !plan->conversion.figures || (figure_low >= 0 && figure_high < figure_rows);
    return has_figures && out->len && begin <= out_low && out_high + plan->conversion.out_size <= end;
}

static bool spans_are_sound(const Plan *plan, const Span *spans, int64_t count) {
    int64_t item_size = plan->conversion.stored_size, chunk_bytes = item_size, chunks = 1;
    for (int axis = 0; axis < plan->axis_count; axis++) {
        const Axis *own = &plan->axes[axis];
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

static bool is_aligned(const Py_buffer *table) { return !table->len || (uintptr_t)table->buf % 8 == 0; }

static PyObject *refuse(void) {
    PyErr_SetString(PyExc_IndexError, "the plan does not fit the memory that it was given");
    return NULL;
}

static PyObject *decode_spans(const Plan *plan, const Source *source, const Span *spans, int64_t count) {
    Workspace *workspace = workspace_take();
    if (!workspace) return PyErr_NoMemory();
    bool is_brief = source->bytes && count == 1 && spans->size < BRIEF_BYTES;
    PyThreadState *thread = is_brief ? NULL : PyEval_SaveThread();
    const char *problem = NULL;
    int64_t done = 0;
    while (done < count && !(problem = decode(workspace, plan, source, &spans[done]))) done++;
    int cause = errno;
    finish_copies();
    if (thread) PyEval_RestoreThread(thread);
    workspace_return(workspace);
    errno = cause;
    if (problem == SYSTEM_ERROR) return PyErr_SetFromErrno(PyExc_OSError);
    return problem ? Py_BuildValue("(Ls)", (long long)done, problem) : Py_NewRef(Py_None);
}

static PyObject *module_decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *stored, *target, *result = NULL;
    Py_buffer spans, axes, runs, fill, markers, figures, out = {0}, bytes = {0};
    long long base;
    int types[3];
    Plan plan;
    Conversion *conversion = &plan.conversion;
    if (!PyArg_ParseTuple(arguments, "OLy*y*y*Oiy*(iiiddy*y*)", &stored, &base, &spans, &axes, &runs, &target, &plan.flags,
                          &fill, &types[0], &types[1], &types[2], &conversion->scale, &conversion->offset, &markers, &figures))
        return NULL;
    Source source = {.length = LIMIT};
    if (PyLong_Check(stored)) {
        source.descriptor = (int)PyLong_AsLong(stored);
    } else if (!PyObject_GetBuffer(stored, &bytes, PyBUF_SIMPLE)) {
        source = (Source){.bytes = bytes.len ? bytes.buf : "", .base = base, .length = bytes.len};
    }
    if (!PyErr_Occurred() && !PyObject_GetBuffer(target, &out, PyBUF_STRIDES | PyBUF_WRITABLE)) {
        conversion->stored = types[0], conversion->work = types[1], conversion->out = types[2];
        conversion->stored_size = fill.len, conversion->out_size = out.itemsize;
        conversion->markers = markers.buf, conversion->marker_count = markers.len / sizeof(double);
        conversion->figures = figures.len ? figures.buf : NULL;
        plan.axes = axes.buf, plan.axis_count = (int)(axes.len / sizeof(Axis));
        plan.out = out.buf, plan.out_is_large = out.len > LARGE_BYTES, plan.fill = fill.buf;
        int64_t count = spans.len / sizeof(Span), figure_rows = figures.len / (conversion->work == F4 ? 12 : 24);
        bool is_sound = is_aligned(&spans) && is_aligned(&axes) && is_aligned(&runs) && is_aligned(&markers) &&
                        is_aligned(&figures) && within(base, 0, LIMIT) && within(axes.len / sizeof(Axis), 1, MOST_AXES) &&
                        conversion_is_sound(conversion) && runs_are_sound(&plan, &runs, &out, figure_rows) &&
                        spans_are_sound(&plan, spans.buf, count);
        result = is_sound ? decode_spans(&plan, &source, spans.buf, count) : refuse();
    }
    Py_buffer *held[] = {&spans, &axes, &runs, &fill, &markers, &figures, &out, &bytes};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) PyBuffer_Release(held[i]);
    return result;
}

static PyObject *gather_samples(const Py_buffer *pool, const Py_buffer *axes, const Py_buffer *runs,
                                const Py_buffer *origins, const Py_buffer *out, bool out_is_large) {
    int64_t axis_count = axes->len / 16, left = runs->len / 16, items = 1, sample_items = 1;
    int64_t lengths[MOST_AXES], run_counts[MOST_AXES];
    const int64_t *described = axes->buf, *run = runs->buf, *by_axis[MOST_AXES];
    if (!is_aligned(axes) || !is_aligned(runs) || !is_aligned(origins) || !within(axis_count, 1, MOST_AXES)) return refuse();
    for (int axis = 0; axis < axis_count; axis++) {
        int64_t steps = 0;
        lengths[axis] = described[2 * axis], run_counts[axis] = described[2 * axis + 1], by_axis[axis] = run;
        if (lengths[axis] < 1 || !multiply(&items, lengths[axis]) || !within(run_counts[axis], 1, left)) return refuse();
        for (int64_t r = 0; r < run_counts[axis]; r++, run += 2, left--)
            if (!within(run[1], 1, LIMIT) || (steps += run[1]) > LIMIT) return refuse();
        if (!multiply(&sample_items, steps)) return refuse();
    }
    int64_t samples = origins->len / 8 / axis_count, item_size = pool->len / items, written = sample_items;
    if (!item_size || !multiply(&written, item_size) || !multiply(&written, samples) || written != out->len) return refuse();
    PyThreadState *thread = written < BRIEF_BYTES ? NULL : PyEval_SaveThread();
    gather(pool->buf, (int)axis_count, lengths, item_size, by_axis, run_counts, origins->buf, samples, out->buf, out_is_large);
    finish_copies();
    if (thread) PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

static PyObject *module_gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer pool, axes, runs, origins, out;
    int out_is_large;
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*w*p", &pool, &axes, &runs, &origins, &out, &out_is_large)) return NULL;
    PyObject *result = gather_samples(&pool, &axes, &runs, &origins, &out, out_is_large);
    Py_buffer *held[] = {&pool, &axes, &runs, &origins, &out};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) PyBuffer_Release(held[i]);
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
