/* The Python module. Each function checks its plans, and then lets go of the GIL. */
#include "jobs.h"

#include <errno.h>

#define BRIEF_BYTES (32 << 10) /* less is copied sooner than the GIL is regained */

static PyObject *module_select(PyObject *Py_UNUSED(module), PyObject *given) {
    Job job = {0};
    PyObject *result = parse_job(given, &job) ? PyByteArray_FromStringAndSize(NULL, job.span_count * sizeof(Span)) : NULL;
    if (result) {
        Span *wanted = (Span *)PyByteArray_AsString(result);
        int64_t found = 0;
        for (const Span *span = job.spans; span < job.spans + job.span_count; span++)
            if (is_wanted(&job.wish, span)) wanted[found++] = *span;
        if (PyByteArray_Resize(result, found * sizeof(Span))) Py_CLEAR(result);
    }
    release_job(&job);
    return result;
}

static void note_faults_in(Job *job, int *faults) {
    for (int64_t t = 0; t < job->wish.target_count; t++) job->wish.targets[t].conversion.faults = faults;
}

/* Returns false with an exception set. */
static bool parse_file(Job *job) {
    Py_buffer *changed_at = &job->own[STORED];
    if (!PyArg_Parse(job->named, "(yw*)", &job->path, changed_at)) return false;
    return (changed_at->len == 8 && (uintptr_t)changed_at->buf % 8 == 0) || refuse();
}

static const char *decode_span(Workspace *workspace, const Job *job, const Span *span) {
    if (job->path) return decode_file(workspace, &job->wish, job->path, *span, job->own[STORED].buf);
    return decode(workspace, &job->wish, &job->source, span);
}

static PyObject *decode_jobs(Job *jobs, Py_ssize_t count) {
    Workspace *workspace = workspace_take();
    if (!workspace) return PyErr_NoMemory();
    bool is_brief = count == 1 && jobs->source.bytes && jobs->span_count == 1 && jobs->spans->size < BRIEF_BYTES;
    int faults = 0;
    PyThreadState *thread = is_brief ? NULL : PyEval_SaveThread();
    const char *problem = NULL;
    const Span *span = NULL;
    for (Job *job = jobs; job < jobs + count && !problem; job++) {
        note_faults_in(job, &faults);
        for (span = job->spans; span < job->spans + job->span_count; span++)
            if (is_wanted(&job->wish, span) && (problem = decode_span(workspace, job, span))) break;
    }
    int cause = errno;
    finish_copies();
    if (thread) PyEval_RestoreThread(thread);
    workspace_return(workspace);
    errno = cause;
    if (problem == SYSTEM_ERROR) return PyErr_SetFromErrno(PyExc_OSError);
    if (problem) return Py_BuildValue("(Ls)", (long long)span->offset, problem);
    if (faults & HOMELESS) return refuse();
    return faults & OVERFLOWED ? PyErr_Format(PyExc_OverflowError, "a value is too large for float16") : Py_NewRef(Py_None);
}

static PyObject *module_decode(PyObject *Py_UNUSED(module), PyObject *given) {
    Py_ssize_t count = PyTuple_Size(given), parsed = 0;
    Job *jobs = PyMem_Calloc(count, sizeof *jobs);
    if (!jobs) return PyErr_NoMemory();
    for (Job *job = jobs; parsed < count; parsed++, job++)
        if (!parse_job(PyTuple_GetItem(given, parsed), job) || (job->named && !parse_file(job))) break;
    PyObject *result = parsed == count ? decode_jobs(jobs, count) : NULL;
    for (Py_ssize_t i = 0; i < count; i++) release_job(&jobs[i]);
    PyMem_Free(jobs);
    return result;
}

/* A call of `download`, whose thread takes the GIL back only for these. */
typedef struct {
    Host host;
    PyThreadState *thread;
    PyObject *wait, *bodies[MOST_DOWNLOADS];
    Download downloads[MOST_DOWNLOADS];
    Job jobs[MOST_DOWNLOADS];
} Call;

static bool leave_python(Call *call) {
    call->host.has_failed = PyErr_Occurred();
    call->thread = PyEval_SaveThread();
    return !call->host.has_failed;
}

static bool wait_once(Host *host) {
    Call *call = (Call *)host;
    if (call->wait == Py_None || host->has_failed) return !host->has_failed;
    PyEval_RestoreThread(call->thread);
    Py_XDECREF(PyObject_CallNoArgs(call->wait));
    call->wait = Py_None;
    return leave_python(call);
}

static char *allocate_body(Host *host, Download *download, int64_t length) {
    Call *call = (Call *)host;
    if (host->has_failed) return NULL;
    PyEval_RestoreThread(call->thread);
    PyObject *body = call->bodies[download - call->downloads] = PyBytes_FromStringAndSize(NULL, length);
    char *bytes = body ? PyBytes_AsString(body) : NULL;
    leave_python(call);
    return bytes;
}

static void check_signals(Host *host) {
    Call *call = (Call *)host;
    PyEval_RestoreThread(call->thread);
    PyErr_CheckSignals();
    leave_python(call);
}

/* libcurl numbers the options that take a number below 10,000, and those that take text below 20,000. */
static void set_option(Download *download, PyObject *given) {
    PyObject *number = PyTuple_GetItem(given, 0), *value = number ? PyTuple_GetItem(given, 1) : NULL;
    int option = value ? (int)PyLong_AsLong(number) : -1;
    if (option < 0 || option >= 20000) refuse();
    else if (option < 10000) download_set_number(download, option, PyLong_AsLong(value));
    else download_set_text(download, option, value == Py_None ? NULL : PyBytes_AsString(value));
}

/* Returns false with an exception set. */
static bool parse_request(PyObject *given, Download *download) {
    PyObject *options, *headers;
    long long start, stop;
    if (!PyArg_Parse(given, "(O!O!LL)", &PyTuple_Type, &options, &PyTuple_Type, &headers, &start, &stop)) return false;
    download->start = start, download->stop = stop, download->state = UNANSWERED;
    for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyTuple_Size(options); i++) set_option(download, PyTuple_GetItem(options, i));
    for (Py_ssize_t i = 0; !PyErr_Occurred() && i < PyTuple_Size(headers); i++) {
        const char *line = PyBytes_AsString(PyTuple_GetItem(headers, i));
        if (line) download_add_header(download, line);
    }
    return !PyErr_Occurred();
}

/* A request alone has four fields, and a job five. */
static bool parse_download(PyObject *given, Call *call, Session *session, int number) {
    Download *download = &call->downloads[number];
    Job *job = &call->jobs[number];
    if (!download_open(download, session, number)) return PyErr_NoMemory();
    if (PyTuple_Size(given) != 5) return !PyErr_Occurred() && parse_request(given, download);
    if (!parse_job(given, job)) return false;
    download->wish = &job->wish, download->spans = job->spans, download->span_count = job->span_count;
    return job->named ? parse_request(job->named, download) : refuse() != NULL;
}

/* The fields of a `Reply`. Headers are given as bytes, since a server may send any. */
static PyObject *reply_of(const Download *d, PyObject *body) {
    const char *version = download_header(d, "ETag"), *region = d->state == REFUSED ? download_header(d, "x-amz-bucket-region") : NULL;
    if (!version || !*version) version = download_header(d, "Last-Modified");
    if (d->state == COMPLETE && body) Py_INCREF(body);
    else body = PyBytes_FromStringAndSize(d->refusal, d->state == REFUSED ? d->at : 0);
    return Py_BuildValue("(iliyyyNLLL)", d->state, d->status, d->error, d->error ? download_error(d) : "", version ? version : "",
                         region ? region : "", body, (long long)d->start, (long long)d->size, (long long)d->skipped);
}

static PyObject *run_downloads(Call *call, Session *session, int count, double patience) {
    int faults[MOST_DOWNLOADS] = {0};
    for (int i = 0; i < count; i++) note_faults_in(&call->jobs[i], &faults[i]);
    if (!(call->host.workspace = workspace_take())) return PyErr_NoMemory();
    call->thread = PyEval_SaveThread();
    download_all(session, call->downloads, count, &call->host, patience);
    finish_copies();
    PyEval_RestoreThread(call->thread);
    workspace_return(call->host.workspace);
    PyObject *replies = call->host.has_failed ? NULL : PyList_New(count);
    for (int i = 0; replies && i < count; i++) {
        if (faults[i]) call->downloads[i].state = UNDECODED;
        PyObject *reply = reply_of(&call->downloads[i], call->bodies[i]);
        if (!reply || PyList_SetItem(replies, i, reply)) Py_CLEAR(replies);
    }
    return replies;
}

static PyObject *module_download(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *wanted, *wait, *replies = NULL;
    double patience;
    long descriptors;
    if (!PyArg_ParseTuple(arguments, "O!Odl", &PyTuple_Type, &wanted, &wait, &patience, &descriptors)) return NULL;
    if (PyTuple_Size(wanted) > MOST_DOWNLOADS) return refuse();
    int count = (int)PyTuple_Size(wanted), parsed = 0;
    Call *call = PyMem_Calloc(1, sizeof *call);
    Session *session = call ? session_take(descriptors) : NULL;
    if (!session) return PyMem_Free(call), PyErr_Format(PyExc_OSError, "libcurl cannot be started");
    call->host = (Host){.wait = wait_once, .allocate = allocate_body, .check_signals = check_signals};
    call->wait = wait;
    while (parsed < count && parse_download(PyTuple_GetItem(wanted, parsed), call, session, parsed)) parsed++;
    if (parsed == count) replies = run_downloads(call, session, count, patience);
    for (int i = 0; i < count; i++) {
        download_close(&call->downloads[i]);
        release_job(&call->jobs[i]);
        Py_XDECREF(call->bodies[i]);
    }
    session_return(session);
    PyMem_Free(call);
    return replies;
}

static PyObject *module_use_libcurl(PyObject *Py_UNUSED(module), PyObject *path) {
    const char *name = PyBytes_AsString(path), *missing = name ? download_prepare(name) : NULL;
    if (missing) return PyErr_Format(PyExc_ImportError, "%s", missing);
    return name ? Py_NewRef(Py_None) : NULL;
}

static PyObject *module_hang_up(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    sessions_close();
    return Py_NewRef(Py_None);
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
    release_buffers(held, used);
    PyMem_Free(samples);
    PyMem_Free(held);
    return result;
}

static PyMethodDef methods[] = {
    {"decode", module_decode, METH_VARARGS, "As `decode` in interpreter.py."},
    {"select", module_select, METH_O, "As `select` in interpreter.py."},
    {"gather", module_gather, METH_VARARGS, "As `gather` in interpreter.py."},
    {"use_libcurl", module_use_libcurl, METH_O, "Take libcurl from the library at a path, or from those that it needs."},
    {"download", module_download, METH_VARARGS, "Make a tuple of requests, given `wait`, seconds of patience and a budget of descriptors; see `Request`."},
    {"hang_up", module_hang_up, METH_NOARGS, "Close the connections that lie idle."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__compiled(void) {
    crc_prepare();
    convert_prepare();
    decode_prepare();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "VERSION", 3)) Py_CLEAR(module); /* as in __init__.py */
    return module;
}
