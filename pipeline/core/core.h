/* The compiled core. tables.py describes the tables that it takes, and interpreter.py does the same work in numpy.
 *
 * jobs.c checks a plan against the memory that it names. After that only stored bytes and replies are in doubt, and
 * decode.c and download.c check those. Only jobs.c and module.c touch Python.
 */
#ifndef CHUNKLINE_CORE_H
#define CHUNKLINE_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define MOST_AXES 32
#define LARGEST_ITEM 16
#define INLINE static inline __attribute__((always_inline))

/* These are numbered as in tables.py. */
typedef enum { BYTES, I1, U1, I2, U2, I4, U4, I8, U8, F2, F4, F8, BF2, TYPE_COUNT } Type;
typedef enum { RAW, BLOSC, BLOSC_BLOCK, ZSTD, DEFLATE, ABSENT } Codec;
enum { CHECKSUM = 1, SWAPPED = 2, SHUFFLED = 4 };

typedef struct {
    int64_t start, count, step, out, out_step, figure, figure_step;
} Run;

typedef struct {
    int64_t offset, length, chunk, codec, first, size;
} Span;

typedef struct {
    int64_t chunk, grid, origin;
} Axis;

/* How the chunks of one object are stored. */
typedef struct {
    int axis_count, flags;
    const Axis *axes;
    const char *fill;
    int64_t item_size;
} Layout;

/* What happens to each value between a decoded chunk and its destination. With `work` BYTES it is only copied. */
typedef struct {
    Type stored, work, out;
    int64_t stored_size, out_size;
    double scale, offset;
    const double *markers;
    int64_t marker_count;
    const char *figures; /* rows of three numbers of the type `work`, or NULL */
    int *faults;         /* where they are noted */
} Conversion;

enum { OVERFLOWED = 1 /* a finite value became an infinite float16 */, HOMELESS = 2 /* a seat lies in no home */ };

/* Samples that each lie somewhere else. */
typedef struct {
    const int64_t *seats, *homes;
    int64_t home_count, places, sample_bytes;
} Seats;

/* Which values are wanted, and where. */
typedef struct {
    const int64_t *run_counts;
    const Run *runs[MOST_AXES];
    Conversion conversion;
    char *out;
    Seats seats; /* instead of `out`, if that is NULL */
    bool out_is_large;
    int64_t first_chunk, last_chunk; /* it wants nothing of a chunk with a number outside these */
    int64_t first_byte, last_byte;   /* nor, of any chunk, a byte outside these */
} Target;

/* Samples to copy out of a pool. An axis without origins starts at 0 in every sample. */
typedef struct {
    int axis_count;
    int64_t item_size, lengths[MOST_AXES], run_counts[MOST_AXES];
    const int64_t *runs[MOST_AXES], *origins[MOST_AXES];
    const char *pool;
    char *out;
    int64_t count;
} Samples;

/* A file if `bytes` is NULL. Else the `length` bytes of an object from its byte `base`. */
typedef struct {
    int descriptor;
    const char *bytes;
    int64_t base, length;
} Source;

/* Decoded items. Byte `k` of item `i` is `planes[k][i * step]`. That describes shuffled and swapped bytes too, so they
 * are put in order only on the way to their destination, and only if they are wanted. */
typedef struct {
    const char *planes[LARGEST_ITEM];
    int64_t step;
    bool are_in_order; /* then the items lie whole, side by side, from `planes[0]` */
} Values;

/* Some steps of one axis: which items they are, the bytes that they go to, and which row of figures each has. */
typedef struct {
    int64_t from;
    char *to;
    int64_t count, from_step, to_step, figure, figure_step;
} Line;

/* What is wanted of one object. */
typedef struct {
    Layout layout;
    Target *targets;
    int64_t target_count;
} Wish;

/* crc.c */
void crc_prepare(void);
uint32_t crc32c(const char *bytes, size_t length);

/* convert.c */
void convert_prepare(void);
void copy_bytes(char *to, const char *from, size_t length, bool bypass_cache, uintptr_t ahead);
void finish_copies(void);
extern void (*convert_lines)(const Conversion *conversion, const Values *values, Line line, const Line *along, bool bypass_cache);

/* copy.c */
bool is_wanted(const Wish *wish, const Span *span);
void scatter(const Wish *wish, const Span *span, const Values *values);
void gather(const Samples *samples, bool out_is_large);

/* decode.c */
typedef struct Workspace Workspace;
extern const char *const SYSTEM_ERROR;
void decode_prepare(void);
Workspace *workspace_take(void);
void workspace_return(Workspace *workspace);
bool is_possible(const Span *span);
const char *decode(Workspace *workspace, const Wish *wish, const Source *source, const Span *span);
const char *decode_file(Workspace *workspace, const Wish *wish, const char *path, Span span, int64_t *changed_at);

/* download.c */
#define MOST_DOWNLOADS 8
typedef struct Session Session;
typedef struct Download Download;
/* Numbered as the outcomes in tables.py: a request that ends while its body is ARRIVING has broken off. */
typedef enum { COMPLETE, UNDECODED, ARRIVING, OTHER_BYTES, REFUSED, UNANSWERED } State;

/* What downloads need of their caller. Once one of its functions has failed, they end. */
typedef struct Host {
    bool (*wait)(struct Host *host); /* until the targets may be written */
    char *(*allocate)(struct Host *host, Download *download, int64_t length);
    void (*check_signals)(struct Host *host);
    Workspace *workspace;
    bool has_failed, has_news;
} Host;

struct Download {
    int64_t start, stop; /* as asked for, and from the reply on, as they lie in the object */
    const Wish *wish;    /* NULL to keep the bytes, in `body` */
    const Span *spans;   /* those that are still to come, in ascending order */
    int64_t span_count;

    State state;
    long status;
    int error;
    int64_t size, skipped; /* of the object; and how many bytes came before `start` */
    int64_t at;            /* the next byte to arrive */
    char *body, refusal[1024];

    Host *host;
    void *easy, *headers;
    bool is_whole;
    Span span; /* that is arriving; it has no length between two */
    char *span_bytes;
    int64_t span_room;
};

const char *download_prepare(const char *path);
Session *session_take(long descriptors);
void session_return(Session *session);
void sessions_close(void);
bool download_open(Download *download, Session *session, int number);
void download_set_number(Download *download, int option, long value);
void download_set_text(Download *download, int option, const char *value);
void download_add_header(Download *download, const char *line);
void download_all(Session *session, Download *downloads, int count, Host *host, double patience);
const char *download_header(const Download *download, const char *name);
const char *download_error(const Download *download);
void download_close(Download *download);

#endif
