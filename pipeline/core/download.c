/* Range requests through libcurl, whose replies are decoded span by span as they arrive. No reply is trusted.
 *
 * The library is the one that the pycurl package has loaded. pycurl's own functions would take the GIL for every 16 kB.
 */
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "core.h"

/* pycurl ships without libcurl's headers. These numbers and layouts are part of its stable interface. */
enum { WRITEDATA = 10001, RANGE = 10007, HTTPHEADER = 10023, WRITEFUNCTION = 20011, MAXCONNECTS = 6, MAX_TOTAL_CONNECTIONS = 13 };
enum { RESPONSE_CODE = 0x200002, PLAIN_HEADERS = 1, LAST_REQUEST = -1, TIMED_OUT = 28, OUT_OF_MEMORY = 27 };
typedef struct {
    char *name, *value;
} Header;
typedef struct {
    int kind;
    void *easy;
    int result;
} Message;

#define FUNCTIONS(X)                                                    \
    X(void *, easy_init, void)                                          \
    X(void, easy_cleanup, void *)                                       \
    X(int, easy_setopt, void *, int, ...)                               \
    X(int, easy_getinfo, void *, int, ...)                              \
    X(int, easy_header, void *, const char *, size_t, unsigned, int, Header **) \
    X(const char *, easy_strerror, int)                                 \
    X(void *, multi_init, void)                                         \
    X(int, multi_cleanup, void *)                                       \
    X(int, multi_setopt, void *, int, ...)                              \
    X(int, multi_add_handle, void *, void *)                            \
    X(int, multi_remove_handle, void *, void *)                         \
    X(int, multi_perform, void *, int *)                                \
    X(int, multi_poll, void *, void *, unsigned, int, int *)            \
    X(Message *, multi_info_read, void *, int *)                        \
    X(void *, slist_append, void *, const char *)                       \
    X(void, slist_free_all, void *)
#define DECLARE(Result, name, ...) static Result (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

#define POLL_MILLISECONDS 200
#define OWN_DESCRIPTORS 3 /* that libcurl keeps for a session, beside its connections */

/* Its connections stay open between calls. */
struct Session {
    void *multi, *easies[MOST_DOWNLOADS];
    Session *next;
};

/* A stack, guarded by the GIL. A forked process forgets its parent's, since even closing them would write to them. */
static Session *idle;
static long session_count; /* idle or not */
static pid_t owner;
static bool is_loaded;

/* Returns what is missing, or NULL. */
const char *download_prepare(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return dlerror();
#define LOAD(Result, name, ...) if (!(*(void **)&name = dlsym(library, "curl_" #name))) return "its libcurl lacks curl_" #name;
    FUNCTIONS(LOAD)
    is_loaded = true;
    return NULL;
}

static void forget_after_fork(void) {
    if (owner != getpid()) idle = NULL, session_count = 0, owner = getpid();
}

/* All sessions share so many descriptors. Requests for which that leaves no connection wait for one. */
Session *session_take(long descriptors) {
    forget_after_fork();
    Session *session = idle;
    if (session) {
        idle = session->next;
    } else {
        if (!is_loaded || !(session = calloc(1, sizeof *session))) return NULL;
        if (!(session->multi = multi_init())) return free(session), NULL;
        session_count++;
    }
    long connections = descriptors / session_count - OWN_DESCRIPTORS;
    connections = connections < 1 ? 1 : connections > MOST_DOWNLOADS ? MOST_DOWNLOADS : connections;
    multi_setopt(session->multi, MAXCONNECTS, connections);
    multi_setopt(session->multi, MAX_TOTAL_CONNECTIONS, connections);
    return session;
}

void session_return(Session *session) { session->next = idle, idle = session; }

void sessions_close(void) {
    forget_after_fork();
    while (idle) {
        Session *session = idle;
        idle = session->next, session_count--;
        for (int i = 0; i < MOST_DOWNLOADS; i++) easy_cleanup(session->easies[i]);
        multi_cleanup(session->multi);
        free(session);
    }
}

bool download_open(Download *download, Session *session, int number) {
    if (!session->easies[number]) session->easies[number] = easy_init();
    return (download->easy = session->easies[number]);
}

/* Where libcurl refuses one of these, the request fails with its error. */
void download_set_number(Download *d, int option, long value) {
    if (!d->error) d->error = easy_setopt(d->easy, option, value);
}

void download_set_text(Download *d, int option, const char *value) {
    if (!d->error) d->error = easy_setopt(d->easy, option, value);
}

void download_add_header(Download *d, const char *line) {
    void *longer = slist_append(d->headers, line);
    if (longer) d->headers = longer;
    else d->error = OUT_OF_MEMORY;
}

void download_close(Download *download) {
    if (download->headers) slist_free_all(download->headers);
    free(download->span_bytes);
}

const char *download_header(const Download *download, const char *name) {
    Header *header;
    return download->status && !easy_header(download->easy, name, 0, PLAIN_HEADERS, LAST_REQUEST, &header) ? header->value : NULL;
}

const char *download_error(const Download *download) { return easy_strerror(download->error); }

/* Finds from the headers which bytes the body holds. Returns whether those include all that were asked for. */
static bool find_range(Download *d) {
    const char *range = download_header(d, "Content-Range"), *length = download_header(d, "Content-Length");
    const char *encoding = download_header(d, "Content-Encoding");
    int64_t last;
    char rest;
    if (range) {
        if (sscanf(range, "bytes %15" SCNd64 "-%15" SCNd64 "/%15" SCNd64 "%c", &d->at, &last, &d->size, &rest) != 3) return false;
    } else { /* a server that knows no ranges sends everything */
        if (d->status != 200 || !length || sscanf(length, "%15" SCNd64 "%c", &d->size, &rest) != 1) return false;
        last = d->size - 1;
    }
    if (d->at < 0 || d->size < 0 || (encoding && strcmp(encoding, "identity"))) return false;
    if (d->start < 0) d->start = d->start + d->size < 0 ? 0 : d->start + d->size;
    if (d->start > d->size) d->start = d->size;
    if (d->stop < 0 || d->stop > d->size) d->stop = d->size;
    if (d->stop < d->start) d->stop = d->start;
    d->skipped = d->start - d->at;
    return d->at <= d->start && last + 1 >= d->stop;
}

static void begin(Download *d) {
    easy_getinfo(d->easy, RESPONSE_CODE, &d->status);
    if (d->status != 200 && d->status != 206) d->state = REFUSED;
    else if (!find_range(d)) d->state = OTHER_BYTES;
    else if (d->wish) d->state = d->span_count ? ARRIVING : COMPLETE;
    else if (!(d->body = d->host->allocate(d->host, d, d->stop - d->start))) d->state = UNDECODED;
    else d->state = d->start < d->stop ? ARRIVING : COMPLETE;
}

/* Keeps whatever of some bytes lies in `start:stop` of the object. Returns how many of them lie before `stop`. */
static int64_t keep(Download *d, const char *bytes, int64_t count, char *into, int64_t start, int64_t stop) {
    int64_t used = stop - d->at < count ? stop - d->at : count, unwanted = start > d->at ? start - d->at : 0;
    if (used > unwanted) memcpy(into + (d->at + unwanted - start), bytes + unwanted, used - unwanted);
    d->at += used;
    return used;
}

static bool make_room(Download *d, const Span *span) {
    if (!is_possible(span) || span->offset < d->at || span->offset > d->stop - span->length) return false;
    if (span->length <= d->span_room) return true;
    free(d->span_bytes);
    d->span_room = span->length + span->length / 8;
    return (d->span_bytes = malloc(d->span_room));
}

static void take_spans(Download *d, const char *bytes, int64_t count) {
    while (count && d->state == ARRIVING) {
        Span *span = &d->span;
        if (!span->length) {
            *span = *d->spans;
            if (d->is_whole) span->offset = 0, span->length = d->size;
            if (!make_room(d, span)) break;
        }
        int64_t used = keep(d, bytes, count, d->span_bytes, span->offset, span->offset + span->length);
        bytes += used, count -= used;
        if (d->at < span->offset + span->length) return;
        Source source = {.bytes = d->span_bytes, .base = span->offset, .length = span->length};
        if (!d->host->wait(d->host) || decode(d->host->workspace, d->wish, &source, span)) break;
        span->length = 0, d->spans++;
        if (!--d->span_count) d->state = COMPLETE;
        if (!count) return;
    }
    if (d->state == ARRIVING) d->state = UNDECODED;
}

/* libcurl calls this with each part of a body. Any answer but `count` ends the request, and closes its connection. */
static size_t receive(const char *bytes, size_t one, size_t count, Download *d) {
    if (!one || !count) return 0;
    d->host->has_news = true;
    if (d->state == UNANSWERED) begin(d);
    if (d->state == REFUSED) return keep(d, bytes, count, d->refusal, 0, sizeof d->refusal);
    if (d->state != ARRIVING) return 0;
    if (d->wish) {
        take_spans(d, bytes, count);
    } else {
        keep(d, bytes, count, d->body, d->start, d->stop);
        if (d->at == d->stop) d->state = COMPLETE;
    }
    return d->state == UNDECODED ? 0 : count;
}

static void send_request(Session *session, Download *d) {
    char range[48];
    if (d->start < 0) snprintf(range, sizeof range, "%" PRId64, d->start);
    else if (d->stop < 0) snprintf(range, sizeof range, "%" PRId64 "-", d->start);
    else snprintf(range, sizeof range, "%" PRId64 "-%" PRId64, d->start, d->stop - 1);
    d->is_whole = !d->start && d->stop < 0;
    easy_setopt(d->easy, WRITEFUNCTION, receive);
    easy_setopt(d->easy, WRITEDATA, d);
    easy_setopt(d->easy, HTTPHEADER, d->headers);
    download_set_text(d, RANGE, range);
    if (!d->error) d->error = multi_add_handle(session->multi, d->easy) ? OUT_OF_MEMORY : TIMED_OUT; /* unless it ends otherwise */
}

static void note_ends(Session *session, Download *downloads, int count) {
    int left;
    for (Message *message; (message = multi_info_read(session->multi, &left));)
        for (Download *d = downloads; d < downloads + count; d++) {
            if (d->easy != message->easy) continue;
            d->error = message->result, d->host->has_news = true;
            if (d->state == UNANSWERED && !d->error) begin(d); /* it has no body */
        }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Makes the requests side by side, until all have ended or nothing has arrived for `patience` seconds. */
void download_all(Session *session, Download *downloads, int count, Host *host, double patience) {
    for (Download *d = downloads; d < downloads + count; d++) d->host = host, send_request(session, d);
    double last_news = now();
    for (int running, ready; !multi_perform(session->multi, &running);) {
        note_ends(session, downloads, count);
        if (host->has_news) last_news = now(), host->has_news = false;
        if (!running || host->has_failed || now() - last_news > patience) break;
        if (multi_poll(session->multi, NULL, 0, POLL_MILLISECONDS, &ready)) break;
        if (!ready) host->check_signals(host);
    }
    for (Download *d = downloads; d < downloads + count; d++) multi_remove_handle(session->multi, d->easy);
}
