/* From a span's stored bytes to its values. No length or offset in those bytes is trusted. */
#include <blosc2.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "core.h"

/* c-blosc2's library holds zstd and zlib-ng, but ships without their headers. */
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
enum { STORED_RAW = 0x2, NOT_SPLIT = 0x10 }; /* flags of a blosc frame */

#define HEADER 16              /* of a blosc frame: versions, flags, item size; decoded, block and stored bytes */
#define HEADROOM 64            /* before the stored bytes, for the header that makes a frame of one block */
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
    Buffer stored, decoded, unshuffled;
    blosc2_context *blosc;
    void *zstd;
    Workspace *next;
};

/* A stack, guarded by the GIL. There are only as many as ever decode at once, however many threads wait for S3. */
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
    Buffer *buffers[] = {&workspace->stored, &workspace->decoded, &workspace->unshuffled};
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

/* A block is one stream, or one for each byte of an item, and each stream begins with its length. c-blosc2 takes a
 * length of 0 or less for a run of one byte. Zarr's format has no such runs, so a wiped block would read as zeros. */
static bool streams_are_sound(const char *frame, int64_t length, int64_t size, int64_t block_size) {
    int64_t blocks = (size + block_size - 1) / block_size, table_end = HEADER + 4 * blocks;
    if (table_end > length) return false;
    for (int64_t block = 0; block < blocks; block++) {
        bool is_split = !(frame[2] & NOT_SPLIT) && (block + 1) * block_size <= size;
        int64_t at = int32_at(frame + HEADER + 4 * block);
        for (int streams = is_split ? (uint8_t)frame[3] : 1; streams; streams--) {
            if (at < table_end || at > length - 4 || int32_at(frame + at) < 1) return false;
            at += 4 + int32_at(frame + at);
        }
    }
    return true;
}

static const char *decode_frame(Workspace *workspace, const char *frame, int64_t length, char *out, int64_t size) {
    if (length < HEADER || length > INT32_MAX || size > INT32_MAX) return UNREADABLE;
    int32_t sizes[3];
    memcpy(sizes, frame + 4, sizeof sizes);
    uint8_t version = frame[0], flags = frame[2], item_size = frame[3];
    /* Only the first format, which is zarr's. The second can name plugins, which c-blosc2 would load and run. */
    bool is_first_format = version <= 2 && (flags & 5) != 5 && !(flags & 8) && flags >> 5 <= 4;
    if (!is_first_format || !item_size || sizes[0] != size || sizes[1] < 1 || sizes[2] != length) return UNREADABLE;
    if (!(flags & STORED_RAW) && !streams_are_sound(frame, length, size, sizes[1])) return UNREADABLE;
    if (!workspace->blosc) workspace->blosc = blosc2_create_dctx(BLOSC2_DPARAMS_DEFAULTS);
    if (!workspace->blosc) return SYSTEM_ERROR;
    return blosc2_decompress_ctx(workspace->blosc, frame, (int32_t)length, out, (int32_t)size) == size ? NULL : UNREADABLE;
}

/* A block decodes alone, so a header and one offset before it make a frame. `kind` is the first word of its own. */
static const char *decode_block(Workspace *workspace, char *block, int64_t length, uint32_t kind, char *out, int64_t size) {
    uint32_t header[5] = {kind, (uint32_t)size, (uint32_t)size, (uint32_t)(length + HEADER + 4), HEADER + 4};
    memcpy(block - sizeof header, header, sizeof header);
    return decode_frame(workspace, block - sizeof header, length + sizeof header, out, size);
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

static void swap_bytes(char *values, int64_t size, int64_t item_size) {
    for (char *item = values; item < values + size; item += item_size)
        for (char *low = item, *high = item + item_size - 1; low < high; low++, high--) {
            char kept = *low;
            *low = *high;
            *high = kept;
        }
}

static void repeat(char *values, int64_t size, const char *item, int64_t item_size) {
    memcpy(values, item, item_size);
    for (int64_t done = item_size; done < size; done *= 2) memcpy(values + done, values, done < size - done ? done : size - done);
}

/* Returns what is wrong with the span, or NULL once `*result` points to its values. */
const char *decode(Workspace *workspace, const Layout *layout, const Source *source, const Span *span, const char **result) {
    int64_t length = span->length, size = span->size, item_size = layout->item_size;
    Codec codec = span->codec & 255;
    const char *stored, *problem = NULL;
    char *copy = NULL, *decoded = NULL;
    if (codec != RAW || layout->flags & SWAPPED)
        if (!(decoded = room(&workspace->decoded, size))) return SYSTEM_ERROR;
    if (codec == ABSENT) {
        repeat(decoded, size, layout->fill, item_size);
        *result = decoded;
        return NULL;
    }

    /* No codec grows its input by more than this, so a damaged index cannot ask for much memory. */
    if (length < 1 || length > 2 * size + 65536) return "a chunk has an impossible length";
    if (span->offset < source->base || span->offset - source->base > source->length - length) return CUT_SHORT;
    if (!source->bytes || codec == BLOSC_BLOCK) {
        if (!room(&workspace->stored, HEADROOM + length)) return SYSTEM_ERROR;
        copy = workspace->stored.bytes + HEADROOM;
    }
    if (source->bytes) {
        stored = source->bytes + (span->offset - source->base);
        if (copy) memcpy(copy, stored, length);
    } else {
        if ((problem = read_file(source->descriptor, copy, span->offset, length))) return problem;
        stored = copy;
    }
    if (layout->flags & CHECKSUM) {
        if (length <= 4 || crc32c(stored, length) != WHOLE) return "a chunk fails its checksum";
        length -= 4;
    }

    switch (codec) {
        case RAW: problem = length == size ? NULL : "a chunk has the wrong size"; break;
        case BLOSC: problem = decode_frame(workspace, stored, length, decoded, size); break;
        case BLOSC_BLOCK: problem = decode_block(workspace, copy, length, span->codec >> 8, decoded, size); break;
        case ZSTD: problem = decode_zstd(workspace, stored, length, decoded, size); break;
        case DEFLATE: problem = decode_deflate(stored, length, decoded, size); break;
        default: problem = UNREADABLE;
    }
    if (problem) return problem;

    const char *values = codec == RAW ? stored : decoded;
    if (layout->flags & SHUFFLED) {
        if (!(decoded = room(&workspace->unshuffled, size))) return SYSTEM_ERROR;
        if (size > INT32_MAX || blosc2_unshuffle(item_size, size, values, decoded) < 0) return UNREADABLE;
        values = decoded;
    }
    if (layout->flags & SWAPPED) {
        if (values != decoded) values = memcpy(decoded, values, size);
        swap_bytes(decoded, size, item_size);
    }
    *result = values;
    return NULL;
}
