/* The kernels' Python face, on the stable ABI. _kernels.pyi describes each function.
 * Arguments are checked here, so that the kernels can trust their pointers and sizes. */
#include <Python.h>

#include "batch.h"
#include "checksum.h"
#include "jpeg.h"
#include "order.h"
#include "resample.h"
#include "run.h"
#include "scan.h"

#define SCANNER "shardserve.scanner"
#define SHARDS "shardserve.shards"
#define REQUESTS "shardserve.requests"

/* Memory: a kernel's buffer, handed to Python without a copy. */

typedef struct {
    PyObject_HEAD
    Buffer buffer;
} Memory;

static PyTypeObject *memory_type;

static int memory_expose(PyObject *self, Py_buffer *view, int flags) {
    static uint64_t nothing;
    Buffer *buffer = &((Memory *)self)->buffer;
    void *data = buffer->data ? (void *)buffer->data : (void *)&nothing;
    return PyBuffer_FillInfo(view, self, data, (Py_ssize_t)buffer->size, 0, flags);
}

static Py_ssize_t memory_length(PyObject *self) { return (Py_ssize_t)((Memory *)self)->buffer.size; }

static void memory_release(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    buffer_free(&((Memory *)self)->buffer);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *memory_take(Buffer *buffer) {
    Memory *memory = PyObject_New(Memory, memory_type);
    if (!memory) return NULL;
    memory->buffer = *buffer;
    *buffer = (Buffer){0};
    return (PyObject *)memory;
}

static PyType_Slot memory_slots[] = {
    {Py_bf_getbuffer, memory_expose}, {Py_sq_length, memory_length},
    {Py_tp_dealloc, memory_release}, {0, NULL}};
static PyType_Spec memory_spec = {"shardserve.native._kernels.Memory", sizeof(Memory), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                  memory_slots};

static PyObject *refuse(Py_buffer *view, const char *why) {
    PyBuffer_Release(view);
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

static bool holds_words(const Py_buffer *view) {
    return view->len % 8 == 0 && (view->len == 0 || (uintptr_t)view->buf % 8 == 0);
}

/* Scanning */

static void release_scanner(PyObject *capsule) {
    Scanner *scanner = PyCapsule_GetPointer(capsule, SCANNER);
    scanner_free(scanner);
    free(scanner);
}

static PyObject *new_scanner(PyObject *module, PyObject *args) {
    int examples_only;
    Py_ssize_t max_keys;
    if (!PyArg_ParseTuple(args, "pn", &examples_only, &max_keys)) return NULL;
    Scanner *scanner = malloc(sizeof *scanner);
    if (!scanner) return PyErr_NoMemory();
    *scanner = (Scanner){.examples_only = examples_only, .max_keys = (size_t)max_keys};
    PyObject *capsule = PyCapsule_New(scanner, SCANNER, release_scanner);
    if (!capsule) free(scanner);
    return capsule;
}

static PyObject *scan(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer view;
    Py_ssize_t size;
    unsigned long long offset;
    if (!PyArg_ParseTuple(args, "Oy*nK", &capsule, &view, &size, &offset)) return NULL;
    Scanner *scanner = PyCapsule_GetPointer(capsule, SCANNER);
    if (!scanner || size < 0 || size > view.len - SLACK)
        return refuse(&view, "the buffer needs SLACK bytes after its data");
    const uint8_t *start = view.buf;
    Span data = {start, start + size};
    Buffer index = {0};
    Stop stop;
    Py_BEGIN_ALLOW_THREADS
    stop = scanner_scan(scanner, &data, offset, &index);
    Py_END_ALLOW_THREADS
    PyObject *result = stop == STOP_NO_MEMORY ? PyErr_NoMemory()
        : Py_BuildValue("niN", (Py_ssize_t)(data.at - start), (int)stop, memory_take(&index));
    buffer_free(&index);
    PyBuffer_Release(&view);
    return result;
}

static PyObject *scan_summary(PyObject *module, PyObject *capsule) {
    const Scanner *scanner = PyCapsule_GetPointer(capsule, SCANNER);
    if (!scanner) return NULL;
    Py_ssize_t count = (Py_ssize_t)(scanner->features.size / sizeof(FeatureTally));
    PyObject *features = PyList_New(count);
    for (Py_ssize_t i = 0; features && i < count; i++) {
        const FeatureTally *f = (const FeatureTally *)scanner->features.data + i;
        PyObject *row = Py_BuildValue(
            "y#OKK[KKK][KKK](KK)(KK)(KK)", scanner->keys.text.data + f->key_start,
            (Py_ssize_t)f->key_size, f->is_list ? Py_True : Py_False, f->present, f->malformed,
            f->empty[1], f->empty[2], f->empty[3], f->filled[1], f->filled[2], f->filled[3],
            f->length.least, f->length.greatest, f->steps.least, f->steps.greatest,
            f->size.least, f->size.greatest);
        if (!row || PyList_SetItem(features, i, row) < 0) Py_CLEAR(features);
    }
    return Py_BuildValue("KKKKON", scanner->examples, scanner->unfamiliar, scanner->malformed,
                         scanner->with_lists, scanner->keys_overflowed ? Py_True : Py_False,
                         features);
}

static PyObject *py_find_header(PyObject *module, PyObject *args) {
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "y*", &view)) return NULL;
    int64_t found;
    Py_BEGIN_ALLOW_THREADS
    found = find_header((Span){view.buf, (const uint8_t *)view.buf + view.len});
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    return PyLong_FromLongLong(found);
}

/* Reading batches */

static void release_shards(PyObject *capsule) {
    Shards *shards = PyCapsule_GetPointer(capsule, SHARDS);
    shards_free(shards);
    free(shards);
}

static bool add_shard(Shards *shards, PyObject *description, long max_maps) {
    const char *data, *index;
    long long records;
    if (!PyArg_Parse(description, "(yyL)", &data, &index, &records)) return false;
    int64_t *start = &shards->starts[shards->count];
    if (records < 0 || __builtin_add_overflow(start[0], records, &start[1])) {
        PyErr_SetString(PyExc_ValueError, "a record count is out of range");
        return false;
    }
    char *data_path = strdup(data), *index_path = strdup(index);
    if (!data_path || !index_path) {
        free(data_path);
        free(index_path);
        PyErr_NoMemory();
        return false;
    }
    Shard *shard = &shards->shards[shards->count++];
    Py_BEGIN_ALLOW_THREADS
    file_open(&shard->data, data_path, records ? max_maps : 0);
    file_open(&shard->index, index_path, records ? max_maps : 0);
    Py_END_ALLOW_THREADS
    return true;
}

static PyObject *open_shards(PyObject *module, PyObject *args) {
    PyObject *descriptions;
    long max_maps;
    if (!PyArg_ParseTuple(args, "O!l", &PyTuple_Type, &descriptions, &max_maps)) return NULL;
    Py_ssize_t count = PyTuple_Size(descriptions);
    Shards *shards = calloc(1, sizeof *shards);
    PyObject *capsule = shards ? PyCapsule_New(shards, SHARDS, release_shards) : PyErr_NoMemory();
    if (!capsule) {
        free(shards);
        return NULL;
    }
    shards->cold = 1;
    shards->shards = calloc((size_t)count + 1, sizeof(Shard));
    shards->starts = calloc((size_t)count + 1, sizeof(int64_t));
    bool opened = (shards->shards && shards->starts) || PyErr_NoMemory();
    for (Py_ssize_t i = 0; opened && i < count; i++)
        opened = add_shard(shards, PyTuple_GetItem(descriptions, i), max_maps);
    if (!opened) Py_CLEAR(capsule);
    return capsule;
}

typedef struct {
    size_t count;
    Request items[];
} Requests;

static void release_requests(PyObject *capsule) {
    Requests *requests = PyCapsule_GetPointer(capsule, REQUESTS);
    for (size_t i = 0; i < requests->count; i++) buffer_free(&requests->items[i].key);
    free(requests);
}

static bool parse_request(PyObject *description, Request *request) {
    const char *key;
    Py_ssize_t key_size;
    long long width;
    if (!PyArg_Parse(description, "(y#iiLpp)", &key, &key_size, &request->source, &request->kind,
                     &width, &request->keep_steps, &request->required))
        return false;
    request->width = width;
    if (request->source < FROM_CONTEXT || request->source > FROM_RECORD ||
        request->kind < KIND_BYTES || request->kind > KIND_INT64 || width > INT32_MAX ||
        (request->source == FROM_RECORD && request->kind != KIND_BYTES)) {
        PyErr_SetString(PyExc_ValueError, "a column request is out of range");
        return false;
    }
    return buffer_append(&request->key, key, (size_t)key_size) || PyErr_NoMemory();
}

static PyObject *compile_requests(PyObject *module, PyObject *args) {
    PyObject *descriptions;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &descriptions)) return NULL;
    Py_ssize_t count = PyTuple_Size(descriptions);
    Requests *requests = calloc(1, sizeof *requests + (size_t)count * sizeof(Request));
    if (!requests) return PyErr_NoMemory();
    requests->count = (size_t)count;
    PyObject *capsule = PyCapsule_New(requests, REQUESTS, release_requests);
    if (!capsule) free(requests);
    for (Py_ssize_t i = 0; capsule && i < count; i++)
        if (!parse_request(PyTuple_GetItem(descriptions, i), &requests->items[i])) Py_CLEAR(capsule);
    return capsule;
}

static PyObject *export_part(Buffer *buffer, char code, size_t row_size, PyObject *make_array) {
    if (!code) return Py_NewRef(Py_None);
    size_t rows = row_size ? buffer->size / row_size : 0;
    PyObject *array = PyObject_CallFunction(make_array, "NC", memory_take(buffer), code);
    if (!array || !row_size) return array;
    PyObject *matrix = PyObject_CallMethod(array, "reshape", "nn", rows, row_size);
    Py_DECREF(array);
    return matrix;
}

static PyObject *export_columns(Batch *batch, PyObject *make_array) {
    PyObject *columns = PyList_New((Py_ssize_t)batch->column_count);
    for (size_t i = 0; columns && i < batch->column_count; i++) {
        Column *column = &batch->columns[i];
        PyObject *parts = PyTuple_New(COLUMN_PARTS);
        for (int part = 0; parts && part < COLUMN_PARTS; part++) {
            PyObject *array = export_part(column_part(column, part), column->codes[part],
                                          part ? 0 : column->padded_size, make_array);
            if (!array || PyTuple_SetItem(parts, part, array) < 0) Py_CLEAR(parts);
        }
        if (!parts || PyList_SetItem(columns, (Py_ssize_t)i, parts) < 0) Py_CLEAR(columns);
    }
    return columns;
}

/* The contents of a tuple of buffers and Nones, which stay exported until `copies_free`. */
typedef struct {
    Py_buffer *views;
    Span *spans;
    size_t count;
} Copies;

static bool copies_take(Copies *copies, PyObject *tuple, size_t rows) {
    if (!tuple || !PyTuple_Size(tuple)) return true;
    if ((size_t)PyTuple_Size(tuple) != rows) return false;
    copies->views = calloc(rows, sizeof(Py_buffer));
    copies->spans = calloc(rows, sizeof(Span));
    if (!copies->views || !copies->spans) return PyErr_NoMemory();
    for (size_t row = 0; row < rows; row++) {
        PyObject *item = PyTuple_GetItem(tuple, (Py_ssize_t)row);
        if (item == Py_None) continue;
        Py_buffer *view = &copies->views[copies->count];
        if (PyObject_GetBuffer(item, view, PyBUF_SIMPLE) < 0) return false;
        copies->count++;
        copies->spans[row] = (Span){view->buf, (const uint8_t *)view->buf + view->len};
    }
    return true;
}

static void copies_free(Copies *copies) {
    for (size_t i = 0; i < copies->count; i++) PyBuffer_Release(&copies->views[i]);
    free(copies->views);
    free(copies->spans);
}

static PyObject *read_batch(PyObject *module, PyObject *args) {
    PyObject *shards_capsule, *requests_capsule, *make_array, *in_memory = NULL;
    Py_buffer numbers;
    int compact;
    if (!PyArg_ParseTuple(args, "OOy*pO|O!", &shards_capsule, &requests_capsule, &numbers,
                          &compact, &make_array, &PyTuple_Type, &in_memory))
        return NULL;
    Shards *shards = PyCapsule_GetPointer(shards_capsule, SHARDS);
    const Requests *requests = shards ? PyCapsule_GetPointer(requests_capsule, REQUESTS) : NULL;
    if (!requests || !holds_words(&numbers)) return refuse(&numbers, "numbers must be int64");
    Copies copies = {0};
    if (!copies_take(&copies, in_memory, (size_t)numbers.len / 8)) {
        copies_free(&copies);
        return refuse(&numbers, "each number needs a record or None");
    }

    Batch batch = {.numbers = numbers.buf, .rows = (size_t)numbers.len / 8, .copies = copies.spans,
                   .requests = requests->items, .column_count = requests->count,
                   .columns = calloc(requests->count + 1, sizeof(Column))};
    Status status;
    shards_install_guard(); /* Each time, as faulthandler and others may have displaced it. */
    Py_BEGIN_ALLOW_THREADS
    status = batch.columns ? batch_read(&batch, shards) : NO_MEMORY;
    for (size_t i = 0; status == OK && i < batch.column_count; i++)
        if (!column_finish(&batch.columns[i], &batch.requests[i], compact)) status = NO_MEMORY;
    Py_END_ALLOW_THREADS

    PyObject *result = status == OK          ? export_columns(&batch, make_array)
                       : status == NO_MEMORY ? PyErr_NoMemory()
                                             : Py_BuildValue("in", status, (Py_ssize_t)batch.failed_row);
    for (size_t i = 0; batch.columns && i < batch.column_count; i++) column_free(&batch.columns[i]);
    free(batch.columns);
    copies_free(&copies);
    PyBuffer_Release(&numbers);
    return result;
}

/* The contents of a tuple of bytes objects, which outlive them. The caller frees the result. */
static Span *spans_of(PyObject *tuple) {
    Span *spans = calloc((size_t)PyTuple_Size(tuple) + 1, sizeof(Span));
    if (!spans) PyErr_NoMemory();
    for (Py_ssize_t i = 0, size; spans && i < PyTuple_Size(tuple); i++) {
        char *data;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, i), &data, &size) < 0) {
            free(spans);
            return NULL;
        }
        spans[i] = (Span){(uint8_t *)data, (uint8_t *)data + size};
    }
    return spans;
}

static PyObject *export_pieces(Buffer *finished) {
    Py_ssize_t count = (Py_ssize_t)(finished->size / sizeof(Buffer));
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *piece = memory_take((Buffer *)finished->data + i);
        if (!piece || PyList_SetItem(list, i, piece) < 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *read_frames(PyObject *module, PyObject *args) {
    PyObject *shards_capsule, *requests_capsule, *names, *metadata, *result = NULL;
    Py_buffer numbers;
    int compact;
    if (!PyArg_ParseTuple(args, "OOy*pO!O!", &shards_capsule, &requests_capsule, &numbers, &compact,
                          &PyTuple_Type, &names, &PyTuple_Type, &metadata))
        return NULL;
    Shards *shards = PyCapsule_GetPointer(shards_capsule, SHARDS);
    const Requests *requests = shards ? PyCapsule_GetPointer(requests_capsule, REQUESTS) : NULL;
    size_t batches = (size_t)PyTuple_Size(metadata), records = (size_t)numbers.len / 8;
    if (!requests || !holds_words(&numbers) || !batches || records % batches ||
        (size_t)PyTuple_Size(names) != 1 + requests->count * COLUMN_PARTS)
        return refuse(&numbers, "the numbers, names and metadata do not go together");

    Run run = {.numbers = numbers.buf, .rows = records / batches, .batches = batches,
               .requests = requests->items, .column_count = requests->count, .compact = compact};
    if ((run.names = spans_of(names)) && (run.metadata = spans_of(metadata))) {
        Status status;
        shards_install_guard();
        Py_BEGIN_ALLOW_THREADS
        status = run_build(&run, shards);
        Py_END_ALLOW_THREADS
        result = status == NO_MEMORY ? PyErr_NoMemory()
            : Py_BuildValue("Nn", export_pieces(&run.pieces.finished), (Py_ssize_t)run.done);
    }
    pieces_free(&run.pieces);
    free((void *)run.names);
    free((void *)run.metadata);
    PyBuffer_Release(&numbers);
    return result;
}

static PyObject *stored_size(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "Oy*", &capsule, &view)) return NULL;
    const Shards *shards = PyCapsule_GetPointer(capsule, SHARDS);
    if (!shards || !holds_words(&view)) return refuse(&view, "numbers must be int64");
    const int64_t *numbers = view.buf;
    size_t total = 0, rows = (size_t)view.len / 8;
    Status status = OK;
    shards_install_guard();
    Py_BEGIN_ALLOW_THREADS
    Place place;
    for (size_t row = 0; row < rows && (status = shards_locate(shards, numbers[row], &place)) == OK; row++)
        total += place.entry.length + FRAMING_SIZE;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    return status == OK ? PyLong_FromSize_t(total) : Py_NewRef(Py_None);
}

static PyObject *locate(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer view, out;
    if (!PyArg_ParseTuple(args, "Oy*w*", &capsule, &view, &out)) return NULL;
    const Shards *shards = PyCapsule_GetPointer(capsule, SHARDS);
    if (!shards || !holds_words(&view) || !holds_words(&out) || out.len != 3 * view.len) {
        PyBuffer_Release(&out);
        return refuse(&view, "numbers must be int64, with room for three times as many");
    }
    const int64_t *numbers = view.buf;
    int64_t *found = out.buf;
    size_t rows = (size_t)view.len / 8;
    Status status = OK;
    shards_install_guard();
    Py_BEGIN_ALLOW_THREADS
    Place place;
    for (size_t row = 0; row < rows && (status = shards_locate(shards, numbers[row], &place)) == OK; row++) {
        *found++ = place.shard - shards->shards;
        *found++ = (int64_t)(place.entry.offset + HEADER_SIZE);
        *found++ = (int64_t)(place.entry.offset + HEADER_SIZE + place.entry.length);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&view);
    PyBuffer_Release(&out);
    return PyBool_FromLong(status == OK);
}

/* The rest */

static PyObject *permute(PyObject *module, PyObject *args) {
    Py_buffer view;
    unsigned long long size;
    int bits;
    const char *key_bytes;
    Py_ssize_t key_size;
    uint64_t keys[ORDER_ROUNDS];
    if (!PyArg_ParseTuple(args, "w*Kiy#", &view, &size, &bits, &key_bytes, &key_size)) return NULL;
    if (!holds_words(&view) || key_size != sizeof keys || bits < 2 || bits > 63 ||
        size > 1ull << bits)
        return refuse(&view, "the permutation's arguments are out of range");
    memcpy(keys, key_bytes, sizeof keys);
    uint64_t *positions = view.buf;
    size_t count = (size_t)view.len / 8;
    for (size_t i = 0; i < count; i++)
        if (positions[i] >= size) return refuse(&view, "a position is out of range");
    /* A batch's worth takes less time than winning the lock back would. */
    PyThreadState *released = count > 2048 ? PyEval_SaveThread() : NULL;
    order_permute(positions, count, size, bits, keys);
    if (released) PyEval_RestoreThread(released);
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject *select_instructions(PyObject *module, PyObject *args) {
    int portable;
    if (!PyArg_ParseTuple(args, "p", &portable)) return NULL;
    resample_select(portable);
    jpeg_select(portable);
    return Py_BuildValue("ss", checksum_select(portable), integers_select(portable));
}

static PyMethodDef functions[] = {
    {"new_scanner", new_scanner, METH_VARARGS, NULL},
    {"scan", scan, METH_VARARGS, NULL},
    {"scan_summary", scan_summary, METH_O, NULL},
    {"find_header", py_find_header, METH_VARARGS, NULL},
    {"open_shards", open_shards, METH_VARARGS, NULL},
    {"compile_requests", compile_requests, METH_VARARGS, NULL},
    {"read_batch", read_batch, METH_VARARGS, NULL},
    {"read_frames", read_frames, METH_VARARGS, NULL},
    {"locate", locate, METH_VARARGS, NULL},
    {"stored_size", stored_size, METH_VARARGS, NULL},
    {"permute", permute, METH_VARARGS, NULL},
    {"select_instructions", select_instructions, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

extern PyMethodDef image_functions[];
extern PyMethodDef render_functions[];

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    checksum_select(false);
    integers_select(false);
    resample_select(false);
    jpeg_select(false);
    if (!(memory_type = (PyTypeObject *)PyType_FromSpec(&memory_spec))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddFunctions(module, render_functions) < 0) Py_CLEAR(module);
    if (module && PyModule_AddFunctions(module, image_functions) < 0) Py_CLEAR(module);
    return module;
}
