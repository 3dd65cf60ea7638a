/* From a span's stored bytes to its values, which are then scattered. No length or offset in those bytes is trusted. */
#include <blosc2.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core.h"

/* c-blosc2's library holds lz4, zstd and zlib-ng, but ships without their headers. */
int LZ4_decompress_safe(const char *in, char *out, int length, int room);
void *ZSTD_createDCtx(void);
size_t ZSTD_decompressDCtx(void *context, void *out, size_t room, const void *in, size_t length);
typedef struct {
    const char *next_in;
    uint32_t avail_in;
    size_t total_in;
    char *next_out;
    uint32_t avail_out;
    size_t total_out;
    void *message, *state, *allocate, *release, *opaque;
    int data_type;
    uint32_t adler;
    unsigned long reserved;
} Inflation;
int32_t zng_inflateInit2(Inflation *stream, int32_t window_bits);
int32_t zng_inflate(Inflation *stream, int32_t flush);
int32_t zng_inflateEnd(Inflation *stream);
enum { GZIP_OR_ZLIB = 15 + 32, FINISH = 4, STREAM_END = 1 };
enum { BYTE_SHUFFLE = 0x1, STORED_RAW = 0x2, NOT_SPLIT = 0x10, LZ4 = 0x20 }; /* flags of a blosc frame */

#define HEADER 16              /* of a blosc frame: versions, flags, item size; decoded, block and stored bytes */
#define KEPT_BYTES (16 << 20)  /* a larger buffer is not kept between calls */
#define WHOLE 0x48674BC7u      /* the CRC of any bytes followed by their own CRC */

const char *const SYSTEM_ERROR = "see errno";
static const char *const CUT_SHORT = "a chunk is cut short";
static const char *const UNREADABLE = "a chunk cannot be decompressed to its size";

typedef struct {
    char *bytes;
    int64_t size;
} Buffer;

struct Workspace {
    Buffer stored, framed, decoded;
    blosc2_context *blosc;
    void *zstd;
    Workspace *next;
};

/* A stack, guarded by the GIL. There are only as many as there have been calls at once. */
static Workspace *idle;

void decode_prepare(void) { blosc2_init(); }

Workspace *workspace_take(void) {
    Workspace *workspace = idle;
    if (!workspace) return calloc(1, sizeof *workspace);
    idle = workspace->next;
    return workspace;
}

static void release(Buffer *buffer) {
    free(buffer->bytes);
    *buffer = (Buffer){NULL, 0};
}

void workspace_return(Workspace *workspace) {
    Buffer *buffers[] = {&workspace->stored, &workspace->framed, &workspace->decoded};
    for (int i = 0; i < 3; i++)
        if (buffers[i]->size > KEPT_BYTES) release(buffers[i]);
    workspace->next = idle;
    idle = workspace;
}

static char *room(Buffer *buffer, int64_t size) {
#ifdef __SANITIZE_ADDRESS__ /* spare bytes would hide an overrun from the fuzzer */
    release(buffer);
    *buffer = (Buffer){malloc(size), size};
#endif
    if (buffer->size < size) {
        release(buffer);
        int64_t ample = (size + size / 8 + 64) / 64 * 64;
        buffer->bytes = aligned_alloc(64, ample);
        buffer->size = buffer->bytes ? ample : 0;
    }
    return buffer->bytes;
}

static const char *read_file(int descriptor, char *into, int64_t offset, int64_t length) {
    while (length) {
        ssize_t count = pread(descriptor, into, length, offset);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return count ? SYSTEM_ERROR : CUT_SHORT;
        into += count;
        offset += count;
        length -= count;
    }
    return NULL;
}

static int64_t int32_at(const char *bytes) {
    int32_t number;
    memcpy(&number, bytes, sizeof number);
    return number;
}

/* The items in `size` bytes that lie together. */
static Values values_in(const char *bytes, int64_t size, int64_t item_size, bool is_shuffled) {
    Values values = {.step = is_shuffled ? 1 : item_size, .are_in_order = !is_shuffled || item_size == 1};
    for (int64_t k = 0; k < item_size; k++) values.planes[k] = bytes + k * (is_shuffled ? size / item_size : 1);
    return values;
}

static void deliver(const Wish *wish, const Span *span, Values values) {
    if (wish->layout.flags & SWAPPED) {
        Values stored = values;
        for (int64_t k = 0, size = wish->layout.item_size; k < size; k++) values.planes[k] = stored.planes[size - 1 - k];
        values.are_in_order = false;
    }
    scatter(wish, span, &values);
}

/* A blosc frame, or one block of it, which has neither a header nor a table of offsets. */
typedef struct {
    const char *bytes;
    int64_t length, size, block_size;
    uint8_t version, codec_version, flags, item_size;
    bool has_header;
} Frame;

/* A block is one stream, or one for each byte of an item. */
static int stream_count(const Frame *frame, int64_t first) {
    return frame->flags & NOT_SPLIT || first + frame->block_size > frame->size ? 1 : frame->item_size;
}

static int64_t block_start(const Frame *frame, int64_t first) {
    return frame->has_header ? int32_at(frame->bytes + HEADER + 4 * (first / frame->block_size)) : 0;
}

/* Each stream begins with its length. c-blosc2 takes a length of 0 or less for a run of one byte. Zarr's format has no
 * such runs, so a wiped block would read as zeros. */
static bool streams_are_sound(const Frame *frame) {
    int64_t blocks = (frame->size + frame->block_size - 1) / frame->block_size;
    int64_t table_end = frame->has_header ? HEADER + 4 * blocks : 0;
    if (table_end > frame->length) return false;
    for (int64_t first = 0; first < frame->size; first += frame->block_size) {
        int64_t at = block_start(frame, first);
        for (int streams = stream_count(frame, first); streams; streams--) {
            if (at < table_end || at > frame->length - 4 || int32_at(frame->bytes + at) < 1) return false;
            at += 4 + int32_at(frame->bytes + at);
        }
        if (at > frame->length) return false;
    }
    return true;
}

/* Returns whether the span holds a sound frame. A block's span has the first word of its frame's header. */
static bool find_frame(const Span *span, const char *bytes, int64_t length, Frame *frame) {
    *frame = (Frame){bytes, length, span->size, span->size, .has_header = (span->codec & 255) == BLOSC};
    if (length > INT32_MAX - HEADER - 4 || span->size > INT32_MAX) return false;
    uint32_t kind = (uint32_t)(span->codec >> 8);
    if (frame->has_header) {
        if (length < HEADER || int32_at(bytes + 4) != span->size || int32_at(bytes + 12) != length) return false;
        kind = (uint32_t)int32_at(bytes), frame->block_size = int32_at(bytes + 8);
    }
    frame->version = kind, frame->codec_version = kind >> 8, frame->flags = kind >> 16, frame->item_size = kind >> 24;
    /* Only the first format, which is zarr's. The second can name plugins, which c-blosc2 would load and run. */
    bool is_first_format = frame->version <= 2 && (frame->flags & 5) != 5 && !(frame->flags & 8) && frame->flags >> 5 <= 4;
    return is_first_format && frame->item_size && frame->block_size > 0 && (frame->flags & STORED_RAW || streams_are_sound(frame));
}

/* Whether it is the usual kind: lz4, with a plane for each byte of the array's items. */
static bool has_planes(const Frame *frame, const Layout *layout) {
    return (frame->flags & ~NOT_SPLIT) == (LZ4 | BYTE_SHUFFLE) && frame->item_size == layout->item_size &&
           frame->block_size % layout->item_size == 0 && !(layout->flags & SHUFFLED);
}

/* c-blosc2 would copy the planes that did not compress, as most of a float's do not, and then unshuffle into yet another
 * copy. Here they stay where they lie, and each wanted block is scattered from them. */
static const char *scatter_planes(const Wish *wish, const Span *span, const Frame *frame, char *decoded) {
    for (int64_t first = 0; first < frame->size; first += frame->block_size) {
        Span block = *span;
        block.first += first;
        block.size = frame->size - first < frame->block_size ? frame->size - first : frame->block_size;
        if (!is_wanted(wish, &block)) continue;
        Values values = {.step = 1, .are_in_order = frame->item_size == 1};
        int streams = stream_count(frame, first), size = (int)(block.size / streams);
        const char *stream = frame->bytes + block_start(frame, first);
        for (int k = 0; k < streams; k++) {
            int length = (int)int32_at(stream);
            values.planes[k] = length == size ? stream + 4 : decoded + k * size;
            if (length != size && LZ4_decompress_safe(stream + 4, decoded + k * size, length, size) != size) return UNREADABLE;
            stream += 4 + length;
        }
        deliver(wish, &block, streams > 1 ? values : values_in(values.planes[0], block.size, frame->item_size, true));
    }
    return NULL;
}

static const char *decode_frame(Workspace *workspace, const Frame *frame, char *out) {
    const char *bytes = frame->bytes;
    int32_t length = (int32_t)frame->length, size = (int32_t)frame->size;
    if (!frame->has_header) { /* a block decodes alone, so a header and one offset before it make a frame */
        int32_t header[5] = {0, size, size, length + HEADER + 4, HEADER + 4};
        memcpy(header, (uint8_t[]){frame->version, frame->codec_version, frame->flags, frame->item_size}, 4);
        if (!(bytes = room(&workspace->framed, sizeof header + length))) return SYSTEM_ERROR;
        memcpy(workspace->framed.bytes, header, sizeof header);
        memcpy(workspace->framed.bytes + sizeof header, frame->bytes, length);
        length += sizeof header;
    }
    if (!workspace->blosc && !(workspace->blosc = blosc2_create_dctx(BLOSC2_DPARAMS_DEFAULTS))) return SYSTEM_ERROR;
    return blosc2_decompress_ctx(workspace->blosc, bytes, length, out, size) == size ? NULL : UNREADABLE;
}

static const char *decode_zstd(Workspace *workspace, const char *in, int64_t length, char *out, int64_t size) {
    if (!workspace->zstd && !(workspace->zstd = ZSTD_createDCtx())) return SYSTEM_ERROR;
    return ZSTD_decompressDCtx(workspace->zstd, out, size, in, length) == (size_t)size ? NULL : UNREADABLE;
}

static const char *decode_deflate(const char *in, int64_t length, char *out, int64_t size) {
    Inflation stream = {.next_in = in, .avail_in = (uint32_t)length, .next_out = out, .avail_out = (uint32_t)size};
    if (zng_inflateInit2(&stream, GZIP_OR_ZLIB)) return UNREADABLE;
    bool is_whole = zng_inflate(&stream, FINISH) == STREAM_END && stream.total_out == (size_t)size;
    zng_inflateEnd(&stream);
    return is_whole ? NULL : UNREADABLE;
}

/* No codec grows its input by more than this, so a damaged index cannot ask for much memory. */
bool is_possible(const Span *span) { return span->length >= 1 && span->length <= 2 * span->size + 65536; }

/* Returns what is wrong with the span, or NULL once its values are where they are wanted. */
const char *decode(Workspace *workspace, const Wish *wish, const Source *source, const Span *span) {
    const Layout *layout = &wish->layout;
    int64_t length = span->length, size = span->size;
    Codec codec = span->codec & 255;
    if (codec == ABSENT) {
        Values fill = {.step = 0};
        for (int64_t k = 0; k < layout->item_size; k++) fill.planes[k] = layout->fill + k;
        scatter(wish, span, &fill);
        return NULL;
    }

    if (!is_possible(span)) return "a chunk has an impossible length";
    if (span->offset < source->base || span->offset - source->base > source->length - length) return CUT_SHORT;
    const char *stored, *problem = NULL;
    if (source->bytes) {
        stored = source->bytes + (span->offset - source->base);
    } else {
        if (!(stored = room(&workspace->stored, length))) return SYSTEM_ERROR;
        if ((problem = read_file(source->descriptor, workspace->stored.bytes, span->offset, length))) return problem;
    }
    if (layout->flags & CHECKSUM) {
        if (length <= 4 || crc32c(stored, length) != WHOLE) return "a chunk fails its checksum";
        length -= 4;
    }

    char *decoded = NULL;
    if (codec != RAW && !(decoded = room(&workspace->decoded, size))) return SYSTEM_ERROR;
    Frame frame;
    switch (codec) {
        case RAW: problem = length == size ? NULL : "a chunk has the wrong size"; break;
        case BLOSC:
        case BLOSC_BLOCK:
            if (!find_frame(span, stored, length, &frame)) return UNREADABLE;
            if (has_planes(&frame, layout)) return scatter_planes(wish, span, &frame, decoded);
            problem = decode_frame(workspace, &frame, decoded);
            break;
        case ZSTD: problem = decode_zstd(workspace, stored, length, decoded, size); break;
        case DEFLATE: problem = decode_deflate(stored, length, decoded, size); break;
        default: problem = UNREADABLE;
    }
    if (!problem) deliver(wish, span, values_in(codec == RAW ? stored : decoded, size, layout->item_size, layout->flags & SHUFFLED));
    return problem;
}

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* A span that is all of a file. `changed_at` gets the file's time in nanoseconds, unless it is missing. */
const char *decode_file(Workspace *workspace, const Wish *wish, const char *path, Span span, int64_t *changed_at) {
    Source source = {.descriptor = open(path, O_RDONLY | O_CLOEXEC), .length = INT64_MAX};
    if (source.descriptor < 0) return errno == ENOENT ? NULL : SYSTEM_ERROR;
    struct stat status;
    const char *problem = fstat(source.descriptor, &status) ? SYSTEM_ERROR : NULL;
    if (!problem) {
        span.offset = 0, span.length = status.st_size;
        problem = decode(workspace, wish, &source, &span);
    }
    if (!problem && fstat(source.descriptor, &status)) problem = SYSTEM_ERROR; /* again, to see a change meanwhile */
    if (!problem) *changed_at = (int64_t)((uint64_t)status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec);
    int cause = errno;
    close(source.descriptor);
    errno = cause;
    return problem;
}
