/* From Python's objects to plans, which are checked to stay inside the memory that they were given. */
#include "jobs.h"

#define LIMIT ((int64_t)1 << 48) /* no sum of a few such numbers overflows */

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

/* Finds each axis's runs, which may reach the bytes `begin:end` of the target's memory. The places that they reach are
 * sums of one term an axis, so their extremes are too. */
static bool runs_are_sound(Target *target, int axis_count, const Py_buffer *runs, int64_t begin, int64_t end, int64_t figure_rows) {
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
    bool has_figures = !target->conversion.figures || (figure_low >= 0 && figure_high < figure_rows);
    return has_figures && begin <= out_low && out_high + target->conversion.out_size <= end;
}

/* Whether each run either steps over whole samples or stays inside one, with all the other axes. */
static bool runs_keep_to_samples(const Target *target, int axis_count) {
    int64_t sample_bytes = target->seats.sample_bytes, reached = target->conversion.out_size;
    for (int axis = 0; axis < axis_count; axis++) {
        int64_t low = 0, high = 0;
        for (const Run *run = target->runs[axis]; run < target->runs[axis] + target->run_counts[axis]; run++)
            reach(run->out % sample_bytes, run->out_step % sample_bytes ? run->out_step : 0, run->count, &low, &high);
        if (low < 0) return false;
        reached += high;
    }
    return reached <= sample_bytes;
}

static int64_t clamp(int64_t value, int64_t low, int64_t high) { return value < low ? low : value > high ? high : value; }

/* From the corners of what it wants, so that most chunks of a shard and most blocks of a chunk are passed over at a glance. */
static void bound_target(Target *target, const Layout *layout) {
    int64_t first_item = 0, last_item = 0;
    for (int axis = 0; axis < layout->axis_count; axis++) {
        const Axis *own = &layout->axes[axis];
        int64_t low = INT64_MAX, high = INT64_MIN, last = own->chunk * own->grid - 1;
        for (const Run *run = target->runs[axis]; run < target->runs[axis] + target->run_counts[axis]; run++)
            reach(run->start, run->step, run->count, &low, &high);
        low = clamp(low - own->origin, 0, last), high = clamp(high - own->origin, 0, last);
        target->first_chunk = target->first_chunk * own->grid + low / own->chunk;
        target->last_chunk = target->last_chunk * own->grid + high / own->chunk;
        bool in_one_chunk = low / own->chunk == high / own->chunk;
        first_item = first_item * own->chunk + (in_one_chunk ? low % own->chunk : 0);
        last_item = last_item * own->chunk + (in_one_chunk ? high % own->chunk : own->chunk - 1);
    }
    target->first_byte = first_item * layout->item_size, target->last_byte = (last_item + 1) * layout->item_size - 1;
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

PyObject *refuse(void) {
    PyErr_SetString(PyExc_IndexError, "the plan does not fit the memory that it was given");
    return NULL;
}

void release_buffers(Py_buffer *buffers, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
}

enum { RUNS, OUT, HOMES, MARKERS, FIGURES, BUFFERS_A_TARGET };

/* Both find the bytes `begin:end` that runs may reach, and return false with an exception set. */
static bool parse_array(PyObject *given, Target *target, Py_buffer *held, int64_t *begin, int64_t *end) {
    Py_buffer *out = &held[OUT];
    if (PyObject_GetBuffer(given, out, PyBUF_STRIDES | PyBUF_WRITABLE)) return false;
    target->out = out->buf, target->out_is_large = out->len > LARGE_BYTES;
    *end = target->conversion.out_size = out->itemsize;
    for (int axis = 0; axis < out->ndim; axis++) *(out->strides[axis] < 0 ? begin : end) += out->strides[axis] * (out->shape[axis] - 1);
    return out->len || refuse();
}

static bool parse_seats(PyObject *given, Target *target, Py_buffer *held, int64_t *end) {
    long long places, sample_bytes, item_size;
    PyObject *type;
    if (!PyArg_Parse(given, "(y*y*LLLO)", &held[OUT], &held[HOMES], &places, &sample_bytes, &item_size, &type)) return false;
    target->seats = (Seats){held[OUT].buf, held[HOMES].buf, held[HOMES].len / 8, places, sample_bytes};
    target->out_is_large = true, target->conversion.out_size = item_size;
    *end = held[OUT].len / 8;
    return (is_aligned(&held[OUT]) && is_aligned(&held[HOMES]) && sample_bytes > 0 && multiply(end, sample_bytes)) || refuse();
}

/* Returns false with an exception set. The caller releases `held` either way. */
static bool parse_target(PyObject *given, const Layout *layout, Target *target, Py_buffer *held) {
    Conversion *c = &target->conversion;
    PyObject *out;
    int stored, work, out_type;
    if (!PyArg_Parse(given, "(y*Oiiiddy*y*)", &held[RUNS], &out, &stored, &work, &out_type, &c->scale, &c->offset,
                     &held[MARKERS], &held[FIGURES]))
        return false;
    int64_t begin = 0, end = 0;
    if (PyTuple_Check(out) ? !parse_seats(out, target, held, &end) : !parse_array(out, target, held, &begin, &end)) return false;
    c->stored = stored, c->work = work, c->out = out_type;
    c->stored_size = layout->item_size;
    c->markers = held[MARKERS].buf, c->marker_count = held[MARKERS].len / sizeof(double);
    c->figures = held[FIGURES].len ? held[FIGURES].buf : NULL;
    int64_t figure_rows = held[FIGURES].len / (c->work == F4 ? 12 : 24);
    if (!is_aligned(&held[RUNS]) || !is_aligned(&held[MARKERS]) || !is_aligned(&held[FIGURES]) || !conversion_is_sound(c) ||
        !runs_are_sound(target, layout->axis_count, &held[RUNS], begin, end, figure_rows) ||
        (!target->out && !runs_keep_to_samples(target, layout->axis_count)))
        return refuse();
    bound_target(target, layout);
    return true;
}

/* Returns false with an exception set. `job` starts as zeros, and the caller releases it either way. */
bool parse_job(PyObject *given, Job *job) {
    Py_buffer *own = job->own;
    Layout *layout = &job->wish.layout;
    PyObject *stored, *targets;
    long long base;
    if (!PyArg_Parse(given, "(OLy*(y*iy*)O!)", &stored, &base, &own[SPANS], &own[AXES], &layout->flags, &own[FILL], &PyTuple_Type,
                     &targets))
        return false;
    if (PyLong_Check(stored))
        job->source = (Source){.descriptor = (int)PyLong_AsLong(stored), .length = LIMIT};
    else if (PyTuple_Check(stored))
        job->named = stored;
    else if (!PyObject_GetBuffer(stored, &own[STORED], PyBUF_SIMPLE))
        job->source = (Source){.bytes = own[STORED].len ? own[STORED].buf : "", .base = base, .length = own[STORED].len};
    if (PyErr_Occurred()) return false;
    int64_t axis_count = own[AXES].len / sizeof(Axis);
    job->spans = own[SPANS].buf, job->span_count = own[SPANS].len / sizeof(Span);
    layout->axes = own[AXES].buf, layout->axis_count = (int)axis_count;
    layout->fill = own[FILL].buf, layout->item_size = own[FILL].len;
    if (!within(base, 0, LIMIT) || !is_aligned(&own[SPANS]) || !is_aligned(&own[AXES]) || !within(axis_count, 1, MOST_AXES) ||
        !within(layout->item_size, 1, LARGEST_ITEM) || !spans_are_sound(layout, job->spans, job->span_count))
        return refuse();
    Py_ssize_t count = PyTuple_Size(targets);
    job->wish.targets = PyMem_Calloc(count, sizeof(Target));
    job->held = PyMem_Calloc(count * BUFFERS_A_TARGET, sizeof(Py_buffer));
    if (!job->wish.targets || !job->held) return PyErr_NoMemory();
    job->wish.target_count = count;
    for (Py_ssize_t t = 0; t < count; t++)
        if (!parse_target(PyTuple_GetItem(targets, t), layout, &job->wish.targets[t], &job->held[t * BUFFERS_A_TARGET])) return false;
    return true;
}

void release_job(Job *job) {
    release_buffers(job->held, job->wish.target_count * BUFFERS_A_TARGET);
    release_buffers(job->own, BUFFERS_A_JOB);
    PyMem_Free(job->wish.targets);
    PyMem_Free(job->held);
}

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
bool parse_copy(PyObject *given, int64_t first, int64_t stop, Samples *samples, Py_buffer *held, Py_ssize_t *used) {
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
