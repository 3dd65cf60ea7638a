/* Moving lines of values. The loops are plain, for the compiler to vectorise, and on x86-64 they exist twice.
 *
 * Every step rounds just as numpy's does, so that data read in place equal a stored copy bit for bit. The build
 * forbids fused multiplication and addition for that reason.
 */
#include <math.h>

#include "core.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define TILE 1024 /* values converted at a time, which stay in the first-level cache */

#if defined(__x86_64__)
#define WITH_AVX2 __attribute__((target("avx2")))
static bool has_avx2;

/* `to` and `length` are multiples of 32. */
WITH_AVX2 static void stream(char *to, const char *from, size_t length, uintptr_t ahead) {
#pragma GCC unroll 4
    for (size_t done = 0; done < length; done += 32) {
        if (ahead && done % 64 == 0) __builtin_prefetch((const void *)((uintptr_t)from + ahead + done));
        _mm256_stream_si256((__m256i *)(to + done), _mm256_loadu_si256((const __m256i *)(from + done)));
    }
}
#endif

/* Memory that will not be read soon is quicker to write past the caches, since its old content is not fetched.
 * Unless `ahead` is 0, the bytes that lie so far beyond these are fetched meanwhile, for the next copy. */
void copy_bytes(char *to, const char *from, size_t length, bool bypass_cache, uintptr_t ahead) {
#if defined(__x86_64__)
    if (bypass_cache && has_avx2 && length >= 64) {
        size_t head = -(uintptr_t)to & 31, done = head + (length - head) / 32 * 32;
        if (head) memcpy(to, from, head);
        stream(to + head, from + head, done - head, ahead);
        if (done < length) memcpy(to + done, from + done, length - done);
        return;
    }
#endif
    (void)bypass_cache;
    for (size_t at = 0; ahead && at < length; at += 64) __builtin_prefetch((const void *)((uintptr_t)from + ahead + at));
    memcpy(to, from, length);
}

/* Makes what bypassed the caches visible to other threads. */
void finish_copies(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* Without a branch, which would keep the loop around it from being vectorised. */
INLINE uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value), nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return (uint16_t)choose((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, nearest_even);
}

INLINE uint16_t to_float16(float value) {
    uint32_t bits = bits_of(value), size = bits & 0x7FFFFFFF;
    uint32_t normal = (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    /* Beside 0.5 a float's last place is 2^-24, the step of the subnormal halves, so the addition rounds them. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t half = choose(size < bits_of(0x1p-14f), subnormal, normal);
    half = choose(size >= bits_of(65536.0f), 0x7C00, half);
    half = choose(size > 0x7F800000, 0x7E00, half);
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

INLINE float from_float16(uint16_t half) {
    uint32_t size = (uint32_t)(half & 0x7FFF) << 13;
    uint32_t finite = bits_of(float_of(size) * 0x1p112f);
    return float_of(choose((half & 0x7C00) == 0x7C00, size | 0x7F800000, finite) | (uint32_t)(half & 0x8000) << 16);
}

INLINE void copy_items(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count, size_t size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, size);
}

/* With the size a constant, each item is one instruction. */
INLINE void copy_strided(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count, int64_t size) {
    switch (size) {
        case 1: copy_items(to, to_step, from, from_step, count, 1); break;
        case 2: copy_items(to, to_step, from, from_step, count, 2); break;
        case 4: copy_items(to, to_step, from, from_step, count, 4); break;
        case 8: copy_items(to, to_step, from, from_step, count, 8); break;
        default: copy_items(to, to_step, from, from_step, count, (size_t)size);
    }
}

/* With the size a constant and the step 1, the compiler vectorises this. */
INLINE void join_bytes(char *restrict to, const Values *values, int64_t at, int64_t step, int64_t count, int64_t size) {
    const Values own = *values;
    for (int64_t i = 0; i < count; i++)
        for (int64_t k = 0; k < size; k++) to[i * size + k] = own.planes[k][at + i * step];
}

/* Writes every `step`th item from `from` on, whole and side by side. */
INLINE void pack(char *to, const Values *values, int64_t from, int64_t step, int64_t count, int64_t size, bool bypass_cache) {
    bool is_shuffled_stretch = values->step == 1 && step == 1;
    if (values->are_in_order && step == 1) copy_bytes(to, values->planes[0] + from * size, count * size, bypass_cache, 0);
    else if (values->are_in_order) copy_strided(to, size, values->planes[0] + from * size, step * size, count, size);
    else if (is_shuffled_stretch && size == 4) join_bytes(to, values, from, 1, count, 4);
    else if (is_shuffled_stretch && size == 2) join_bytes(to, values, from, 1, count, 2);
    else if (is_shuffled_stretch && size == 8) join_bytes(to, values, from, 1, count, 8);
    else join_bytes(to, values, from * values->step, step * values->step, count, size);
}

#define EACH for (int64_t i = 0; i < count; i++)
#define AS_IT_IS(value) (value)

#define LOAD(code, Stored, widen)                                   \
    case code:                                                      \
        EACH {                                                      \
            Stored item;                                            \
            memcpy(&item, from + i * sizeof item, sizeof item);     \
            values[i] = widen(item);                                \
        }                                                           \
        break

#define STORE(code, Out, narrow)                                    \
    case code:                                                      \
        EACH {                                                      \
            Out item = (Out)narrow(values[i]);                      \
            memcpy(to + i * sizeof item, &item, sizeof item);       \
        }                                                           \
        break

/* Converts up to TILE values that lie side by side, computing in the type Work. */
#define DEFINE_TILE(name, Work)                                                                                  \
    INLINE void name(const Conversion *c, const char *restrict from, char *restrict to, int64_t count,           \
                     int64_t figure, int64_t figure_step) {                                                      \
        Work values[TILE];                                                                                       \
        switch (c->stored) {                                                                                     \
            LOAD(I1, int8_t, AS_IT_IS);                                                                          \
            LOAD(U1, uint8_t, AS_IT_IS);                                                                         \
            LOAD(I2, int16_t, AS_IT_IS);                                                                         \
            LOAD(U2, uint16_t, AS_IT_IS);                                                                        \
            LOAD(I4, int32_t, AS_IT_IS);                                                                         \
            LOAD(U4, uint32_t, AS_IT_IS);                                                                        \
            LOAD(I8, int64_t, AS_IT_IS);                                                                         \
            LOAD(U8, uint64_t, AS_IT_IS);                                                                        \
            LOAD(F2, uint16_t, from_float16);                                                                    \
            LOAD(F4, float, AS_IT_IS);                                                                           \
            LOAD(F8, double, AS_IT_IS);                                                                          \
            default: return;                                                                                     \
        }                                                                                                        \
        for (int64_t m = 0; m < c->marker_count; m++) {                                                          \
            Work marker = (Work)c->markers[m];                                                                   \
            EACH values[i] = values[i] == marker ? (Work)NAN : values[i];                                        \
        }                                                                                                        \
        double scale = c->scale, offset = c->offset;                                                             \
        if (scale != 1 || offset != 0) EACH values[i] = (Work)((double)values[i] * scale + offset);              \
        if (c->figures) {                                                                                        \
            const Work *row = (const Work *)c->figures + 3 * figure;                                             \
            Work coarse = row[0], fine = row[1], spread = row[2];                                                \
            if (!figure_step) EACH values[i] = (values[i] - coarse - fine) / spread;                             \
            else EACH {                                                                                          \
                const Work *own = row + 3 * i * figure_step;                                                     \
                values[i] = (values[i] - own[0] - own[1]) / own[2];                                              \
            }                                                                                                    \
        }                                                                                                        \
        if (c->out == F2) {                                                                                      \
            int too_large = 0;                                                                                   \
            EACH too_large |= (fabsf((float)values[i]) >= 65520.0f) & (fabsf((float)values[i]) < INFINITY);      \
            if (too_large) *c->faults |= OVERFLOWED;                                                             \
        }                                                                                                        \
        switch (c->out) {                                                                                        \
            STORE(I4, int32_t, AS_IT_IS);                                                                        \
            STORE(I8, int64_t, AS_IT_IS);                                                                        \
            STORE(F2, uint16_t, to_float16);                                                                     \
            STORE(BF2, uint16_t, to_bfloat16);                                                                   \
            STORE(F4, float, AS_IT_IS);                                                                          \
            STORE(F8, double, AS_IT_IS);                                                                         \
            default: return;                                                                                     \
        }                                                                                                        \
    }

DEFINE_TILE(convert_floats, float)
DEFINE_TILE(convert_doubles, double)

INLINE void move_by_tiles(const Conversion *c, const Values *values, Line line, bool bypass_cache) {
    bool from_is_dense = values->are_in_order && line.from_step == 1, to_is_dense = line.to_step == c->out_size;
    _Alignas(64) char packed[TILE * LARGEST_ITEM], converted[TILE * 8];
    for (int64_t done = 0; done < line.count; done += TILE) {
        int64_t count = line.count - done < TILE ? line.count - done : TILE;
        int64_t from = line.from + done * line.from_step, figure = line.figure + done * line.figure_step;
        char *to = line.to + done * line.to_step;
        const char *items = from_is_dense ? values->planes[0] + from * c->stored_size : packed;
        if (!from_is_dense) pack(packed, values, from, line.from_step, count, c->stored_size, false);
        if (c->work != BYTES) {
            char *target = to_is_dense && !bypass_cache ? to : converted;
            if (c->work == F4) convert_floats(c, items, target, count, figure, line.figure_step);
            else convert_doubles(c, items, target, count, figure, line.figure_step);
            items = target;
        }
        if (!to_is_dense) copy_strided(to, line.to_step, items, c->out_size, count, c->out_size);
        else if (items != to) copy_bytes(to, items, count * c->out_size, bypass_cache, 0);
    }
}

#if defined(__x86_64__)
#define EIGHT(plane) _mm_loadl_epi64((const void *)(planes[plane] + at))

/* Eight items of a type that a float holds exactly, from their planes. */
WITH_AVX2 INLINE __m256 load_eight(Type stored, const char *const *planes, int64_t at) {
    if (stored == U1) return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(EIGHT(0)));
    __m128i low = _mm_unpacklo_epi8(EIGHT(0), EIGHT(1));
    if (stored == U2) return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(low));
    if (stored == I2) return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(low));
    __m128i high = _mm_unpacklo_epi8(EIGHT(2), EIGHT(3));
    return (__m256)_mm256_set_m128i(_mm_unpackhi_epi16(low, high), _mm_unpacklo_epi16(low, high));
}

typedef struct {
    bool masks, standardizes;
    float marker, other_marker, coarse, fine, spread;
} Steps;

WITH_AVX2 INLINE __m256 converted(__m256 floats, const Steps *steps) {
    if (steps->masks)
        floats = _mm256_blendv_ps(floats, _mm256_set1_ps(NAN), (__m256)((floats == steps->marker) | (floats == steps->other_marker)));
    if (steps->standardizes) floats = (floats - steps->coarse - steps->fine) / steps->spread;
    return floats;
}

/* The unpacking instructions keep to the halves of a vector, so the halves are put in order afterwards. */
WITH_AVX2 INLINE void stream_thirty_two(char *to, const char *const *planes, int64_t at, const Steps *steps) {
    __m256i bytes[4], floats[4];
    for (int k = 0; k < 4; k++) bytes[k] = _mm256_loadu_si256((const void *)(planes[k] + at));
    __m256i low = _mm256_unpacklo_epi8(bytes[0], bytes[1]), high = _mm256_unpacklo_epi8(bytes[2], bytes[3]);
    floats[0] = _mm256_unpacklo_epi16(low, high), floats[1] = _mm256_unpackhi_epi16(low, high);
    low = _mm256_unpackhi_epi8(bytes[0], bytes[1]), high = _mm256_unpackhi_epi8(bytes[2], bytes[3]);
    floats[2] = _mm256_unpacklo_epi16(low, high), floats[3] = _mm256_unpackhi_epi16(low, high);
#define STREAM(nth, first, halves) \
    _mm256_stream_ps((void *)(to + 32 * nth), converted((__m256)_mm256_permute2x128_si256(floats[first], floats[first + 1], halves), steps))
    STREAM(0, 0, 0x20), STREAM(1, 2, 0x20), STREAM(2, 0, 0x31), STREAM(3, 2, 0x31);
}

/* A line has eight values or more. Where it starts or ends between two vectors, some of them are written twice. */
WITH_AVX2 INLINE void move_eights(Type stored, const Conversion *c, const Values *values, Line line, Line along, bool bypass_cache) {
    const char *planes[4] = {values->planes[0], values->planes[1], values->planes[2], values->planes[3]};
    bool converts = c->work != BYTES;
    Steps steps = {.masks = converts && c->marker_count, .standardizes = converts && c->figures};
    if (steps.masks) steps.marker = (float)c->markers[0], steps.other_marker = (float)c->markers[c->marker_count - 1];
    for (int64_t i = 0; i < along.count; i++) {
        if (steps.standardizes) {
            const float *row = (const float *)c->figures + 3 * (line.figure + i * along.figure_step);
            steps.coarse = row[0], steps.fine = row[1], steps.spread = row[2];
        }
        char *to = line.to + i * along.to_step;
        int64_t from = line.from + i * along.from_step, done = 0, last = line.count - 8;
#define FLOATS(at) converted(load_eight(stored, planes, from + (at)), &steps)
        if (bypass_cache && (uintptr_t)to % 4 == 0) {
            if ((done = (-(uintptr_t)to & 31) / 4)) _mm256_storeu_ps((void *)to, FLOATS(0));
            for (; stored == F4 && done + 24 <= last; done += 32) stream_thirty_two(to + 4 * done, planes, from + done, &steps);
            for (; done <= last; done += 8) _mm256_stream_ps((void *)(to + 4 * done), FLOATS(done));
        } else {
            for (; done <= last; done += 8) _mm256_storeu_ps((void *)(to + 4 * done), FLOATS(done));
        }
        if (done < line.count) _mm256_storeu_ps((void *)(to + 4 * last), FLOATS(last));
    }
}

/* Most of all data are shuffled, and become floats that are at most masked and standardized. They go from their planes to
 * memory in one loop, so that the arithmetic is done while the stores drain. Returns whether these lines are such. */
WITH_AVX2 __attribute__((noinline)) static bool move_to_floats(const Conversion *c, const Values *values, Line line, Line along,
                                                               bool bypass_cache) {
    bool only_standardizes = c->work == F4 && c->out == F4 && c->marker_count <= 2 && c->scale == 1 && c->offset == 0 && !line.figure_step;
    switch (c->work == BYTES ? F4 : only_standardizes ? c->stored : BYTES) {
        case F4: move_eights(F4, c, values, line, along, bypass_cache); return true;
        case U2: move_eights(U2, c, values, line, along, bypass_cache); return true;
        case I2: move_eights(I2, c, values, line, along, bypass_cache); return true;
        case U1: move_eights(U1, c, values, line, along, bypass_cache); return true;
        default: return false;
    }
}
#endif

/* A line for each step of `along`. */
INLINE void move(const Conversion *c, const Values *values, Line line, const Line *along, bool bypass_cache) {
    bool is_copy = c->work == BYTES && line.to_step == c->out_size && (values->are_in_order || !bypass_cache);
    for (int64_t i = 0; i < along->count; i++) {
        Line next = line;
        next.from += i * along->from_step;
        next.to += i * along->to_step;
        next.figure += i * along->figure_step;
        if (is_copy) pack(next.to, values, next.from, next.from_step, next.count, c->out_size, bypass_cache);
        else move_by_tiles(c, values, next, bypass_cache);
    }
}

static void move_portably(const Conversion *c, const Values *values, Line line, const Line *along, bool bypass_cache) {
    move(c, values, line, along, bypass_cache);
}

void (*convert_lines)(const Conversion *, const Values *, Line, const Line *, bool) = move_portably;

#if defined(__x86_64__)
WITH_AVX2 static void move_with_avx2(const Conversion *c, const Values *values, Line line, const Line *along, bool bypass_cache) {
    bool are_dense = values->step == 1 && line.from_step == 1 && c->out_size == 4 && line.to_step == 4 && line.count >= 8;
    if (!are_dense || !move_to_floats(c, values, line, *along, bypass_cache)) move(c, values, line, along, bypass_cache);
}
#endif

void convert_prepare(void) {
#if defined(__x86_64__)
    has_avx2 = __builtin_cpu_supports("avx2");
    if (has_avx2) convert_lines = move_with_avx2;
#endif
}
