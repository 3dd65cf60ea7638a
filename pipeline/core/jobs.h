/* Plans, with the buffers of Python's that they hold. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core.h"

#define LARGE_BYTES (2 << 20) /* more than this will have left the cache when it is read */

enum { STORED, SPANS, AXES, FILL, BUFFERS_A_JOB };
enum { POOL, SHAPE, BATCH, ORIGINS, BUFFERS_A_COPY = ORIGINS + MOST_AXES };

typedef struct {
    Source source;
    PyObject *named; /* instead, a `File` or a `Request` */
    const char *path;
    const Span *spans;
    int64_t span_count;
    Wish wish;
    Py_buffer own[BUFFERS_A_JOB], *held; /* its own, and its targets' */
} Job;

PyObject *refuse(void);
void release_buffers(Py_buffer *buffers, Py_ssize_t count);
bool parse_job(PyObject *given, Job *job);
void release_job(Job *job);
bool parse_copy(PyObject *given, int64_t first, int64_t stop, Samples *samples, Py_buffer *held, Py_ssize_t *used);
