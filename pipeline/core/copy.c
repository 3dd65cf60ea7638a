/* Finding the lines to move: from a decoded span to the runs' places, and from a pool to a batch. */
#include <stdlib.h>

#include "core.h"

#define LONG_STRETCH 1024 /* bytes; shorter ones are slower when they bypass the caches */
#define SHORT_STRETCH 16384 /* it ends before the processor sees that it is reading one, so the next is fetched for it */

/* Part of a chunk that is being scattered, and the steps of each axis that the current runs take from it. */
typedef struct {
    const Layout *layout;
    const Target *target;
    const Values *values;
    int64_t corner[MOST_AXES], stride[MOST_AXES]; /* of the chunk: in the array, and in items */
    int64_t low[MOST_AXES], high[MOST_AXES];      /* of the part, in the array */
    Line taken[MOST_AXES];
} Part;

static void move_lines(const Part *part, const Line *axes, int axis, Line line, bool bypass_cache) {
    const Line *along = &axes[axis];
    if (axis == 1) {
        convert_lines(&part->target->conversion, part->values, line, along, bypass_cache);
        return;
    }
    for (int64_t i = 0; i < along->count; i++) {
        Line next = line;
        next.from += i * along->from_step;
        next.to += i * along->to_step;
        next.figure += i * along->figure_step;
        move_lines(part, axes, axis - 1, next, bypass_cache);
    }
}

/* One run of every axis. Both lists begin with the innermost. */
typedef struct {
    Line inside[MOST_AXES]; /* the axes that step through one array, or through one seated sample */
    Line across[MOST_AXES]; /* those that step from one seated sample to another; their `to_step` counts samples */
    int inside_count, across_count;
} Box;

static void move_inside(const Part *part, const Box *box, int64_t from, char *to, int64_t figure) {
    const Target *target = part->target;
    const Line *axes = box->inside;
    Line line = axes[0];
    line.from = from;
    line.to = to;
    line.figure = figure;
    int64_t line_bytes = line.count * target->conversion.out_size, stretch = line_bytes;
    bool lines_join = axes[1].to_step == line_bytes && ((uintptr_t)to | line_bytes) % 32 == 0;
    if (lines_join) stretch *= axes[1].count;
    move_lines(part, axes, box->inside_count - 1, line, target->out_is_large && stretch >= LONG_STRETCH);
}

/* `to` is counted from the start of the sample. */
static void move_across(const Part *part, const Box *box, int axis, int64_t from, int64_t sample, int64_t to, int64_t figure) {
    if (axis >= 0) {
        const Line *along = &box->across[axis];
        for (int64_t i = 0; i < along->count; i++)
            move_across(part, box, axis - 1, from + i * along->from_step, sample + i * along->to_step, to,
                        figure + i * along->figure_step);
        return;
    }
    const Seats *seats = &part->target->seats;
    int64_t seat = seats->seats[sample], home = seat >> 32, place = seat & UINT32_MAX;
    if (seat < 0) return;
    if (home >= seats->home_count || place >= seats->places || !seats->homes[home])
        *part->target->conversion.faults |= HOMELESS;
    else
        move_inside(part, box, from, (char *)seats->homes[home] + place * seats->sample_bytes + to, figure);
}

/* Axes that continue one another on all sides are moved as one. */
static void move_box(const Part *part, int64_t from, int64_t to, int64_t figure) {
    const Target *target = part->target;
    int64_t sample_bytes = target->seats.sample_bytes;
    Box box;
    box.inside_count = box.across_count = 0;
    for (int axis = part->layout->axis_count - 1; axis >= 0; axis--) {
        Line outer = part->taken[axis], *inner = &box.inside[box.inside_count ? box.inside_count - 1 : 0];
        if (outer.count == 1) continue;
        if (!target->out && llabs(outer.to_step) >= sample_bytes) {
            outer.to_step /= sample_bytes;
            box.across[box.across_count++] = outer;
        } else if (box.inside_count && outer.from_step == inner->count * inner->from_step &&
                   outer.to_step == inner->count * inner->to_step && outer.figure_step == inner->count * inner->figure_step) {
            inner->count *= outer.count;
        } else {
            box.inside[box.inside_count++] = outer;
        }
    }
    while (box.inside_count < 2)
        box.inside[box.inside_count++] = (Line){.count = 1, .from_step = 1, .to_step = target->conversion.out_size};
    if (target->out) move_inside(part, &box, from, target->out + to, figure);
    else move_across(part, &box, box.across_count - 1, from, to / sample_bytes, to % sample_bytes, figure);
}

static bool take_runs(Part *part, int axis, int64_t from, int64_t to, int64_t figure) {
    const Target *target = part->target;
    if (axis == part->layout->axis_count) {
        if (part->values) move_box(part, from, to, figure);
        return true;
    }
    bool wants_any = false;
    int64_t low = part->low[axis], high = part->high[axis];
    for (int64_t r = 0; r < target->run_counts[axis]; r++) {
        const Run *run = &target->runs[axis][r];
        if (run->start >= high || run->start + (run->count - 1) * run->step < low) continue;
        int64_t first = run->start >= low ? 0 : (low - run->start + run->step - 1) / run->step;
        int64_t end = (high - run->start + run->step - 1) / run->step;
        if (end > run->count) end = run->count;
        if (end <= first) continue;
        part->taken[axis] = (Line){
            .count = end - first,
            .from_step = end - first > 1 ? run->step * part->stride[axis] : 0,
            .to_step = run->out_step,
            .figure_step = run->figure_step,
        };
        int64_t in_chunk = run->start + first * run->step - part->corner[axis];
        wants_any = take_runs(part, axis + 1, from + in_chunk * part->stride[axis], to + run->out + first * run->out_step,
                              figure + run->figure + first * run->figure_step);
        if (!wants_any || !part->values) break; /* the later axes are the same for every run of this one */
    }
    return wants_any;
}

/* A span is a stretch of a chunk's bytes. It is cut into boxes: the rest of a line, the rest of a plane, and so on.
 * Returns whether the target wants any of it. Without `values` that is all that it does. */
static bool take_span(const Layout *layout, const Target *target, const Span *span, const Values *values) {
    if (span->chunk < target->first_chunk || span->chunk > target->last_chunk) return false;
    if (span->first > target->last_byte || span->first + span->size <= target->first_byte) return false;
    bool wants_any = false;
    Part part;
    part.layout = layout;
    part.target = target;
    part.values = values;
    int64_t number = span->chunk, stride = 1, first = span->first / layout->item_size;
    for (int axis = layout->axis_count - 1; axis >= 0; axis--) {
        const Axis *own = &layout->axes[axis];
        part.corner[axis] = own->origin + number % own->grid * own->chunk;
        part.stride[axis] = stride;
        number /= own->grid;
        stride *= own->chunk;
    }
    for (int64_t at = first, end = first + span->size / layout->item_size; at < end;) {
        int cut = 0;
        while (at % part.stride[cut] || at + part.stride[cut] > end) cut++;
        for (int axis = 0; axis < layout->axis_count; axis++) {
            int64_t length = layout->axes[axis].chunk, place = at / part.stride[axis] % length;
            int64_t count = axis < cut ? 1 : length - place;
            if (axis == cut && count > (end - at) / part.stride[axis]) count = (end - at) / part.stride[axis];
            part.low[axis] = part.corner[axis] + place;
            part.high[axis] = part.low[axis] + count;
        }
        wants_any |= take_runs(&part, 0, -first, 0, 0);
        at += (part.high[cut] - part.low[cut]) * part.stride[cut];
    }
    return wants_any;
}

bool is_wanted(const Wish *wish, const Span *span) {
    for (int64_t t = 0; t < wish->target_count; t++)
        if (take_span(&wish->layout, &wish->targets[t], span, NULL)) return true;
    return false;
}

void scatter(const Wish *wish, const Span *span, const Values *values) {
    for (int64_t t = 0; t < wish->target_count; t++) take_span(&wish->layout, &wish->targets[t], span, values);
}

typedef struct {
    const Samples *samples;
    int64_t number, stride[MOST_AXES];
    bool out_is_large;
    uintptr_t to_next; /* how far the next sample lies beyond this one in the pool */
} Sample;

static char *gather_axis(const Sample *sample, int axis, const char *from, char *to) {
    const Samples *samples = sample->samples;
    int64_t length = samples->lengths[axis], stride = sample->stride[axis];
    uint64_t origin = samples->origins[axis] ? samples->origins[axis][sample->number] : 0;
    for (int64_t r = 0; r < samples->run_counts[axis]; r++) {
        uint64_t at = origin + (uint64_t)samples->runs[axis][2 * r];
        if (at >= (uint64_t)length) at %= (uint64_t)length;
        for (int64_t left = samples->runs[axis][2 * r + 1]; left;) {
            int64_t count = 1;
            if (axis == samples->axis_count - 1) {
                count = left < length - (int64_t)at ? left : length - (int64_t)at;
                int64_t bytes = count * stride;
                bool bypass_cache = sample->out_is_large && bytes >= LONG_STRETCH;
                copy_bytes(to, from + at * stride, bytes, bypass_cache, bytes <= SHORT_STRETCH ? sample->to_next : 0);
                to += bytes;
            } else {
                to = gather_axis(sample, axis + 1, from + at * stride, to);
            }
            left -= count;
            at = at + count == (uint64_t)length ? 0 : at + count;
        }
    }
    return to;
}

static uintptr_t distance_to_next(const Sample *sample) {
    const Samples *samples = sample->samples;
    uintptr_t distance = 0;
    for (int axis = 0; axis < samples->axis_count && sample->number + 1 < samples->count; axis++) {
        const int64_t *origins = samples->origins[axis];
        if (origins) distance += ((uintptr_t)origins[sample->number + 1] - origins[sample->number]) * sample->stride[axis];
    }
    return distance;
}

/* Every axis wraps round, so no origin leads outside the pool. */
void gather(const Samples *samples, bool out_is_large) {
    Sample sample = {.samples = samples, .out_is_large = out_is_large};
    int64_t stride = samples->item_size;
    for (int axis = samples->axis_count - 1; axis >= 0; axis--) {
        sample.stride[axis] = stride;
        stride *= samples->lengths[axis];
    }
    for (char *out = samples->out; sample.number < samples->count; sample.number++) {
        sample.to_next = distance_to_next(&sample);
        out = gather_axis(&sample, 0, samples->pool, out);
    }
}
