/* The Python face of the image kernels. As in module.c, arguments are checked here. */
#include <Python.h>

#include "jpeg.h"

/* A call's arrays, in the order of its arguments. Each axis has its places, then its weights. */
enum { SOURCE, OUT, ROWS, COLUMNS = ROWS + 2, ARRAYS = COLUMNS + 2 };

typedef struct {
    Py_buffer views[ARRAYS];
    int held;
    Picture out;
    Taps down, across;
} Arguments;

static bool as_picture(const Py_buffer *view, Picture *picture) {
    if (view->ndim != 3 || (strcmp(view->format, "B") && strcmp(view->format, "f"))) return false;
    const Py_ssize_t *shape = view->shape, *strides = view->strides, item = view->itemsize;
    *picture = (Picture){view->buf, shape[0], shape[1], shape[2], strides[0], item == 4};
    return shape[2] >= 1 && shape[2] <= 4 && strides[0] >= 0 &&
           (shape[2] == 1 || strides[2] == item) && (shape[1] == 1 || strides[1] == shape[2] * item);
}

static bool as_taps(const Py_buffer *places, size_t outputs, Taps *taps) {
    const Py_buffer *weights = places + 1;
    *taps = (Taps){places->buf, weights->buf, outputs ? (size_t)places->len / 4 / outputs : 0};
    return taps->count && places->len == weights->len && !strcmp(places->format, "i") &&
           !strcmp(weights->format, "f");
}

/* Take the first `count` arguments. `finish` must follow, even if this fails. */
static bool hold(Arguments *given, PyObject *args, int count, int source_flags) {
    for (given->held = 0; given->held < count; given->held++) {
        int flags = given->held == SOURCE ? source_flags
                    : given->held == OUT  ? PyBUF_RECORDS
                                          : PyBUF_C_CONTIGUOUS | PyBUF_FORMAT;
        PyObject *array = PyTuple_GetItem(args, given->held);
        if (!array || PyObject_GetBuffer(array, &given->views[given->held], flags) < 0) return false;
    }
    return as_picture(&given->views[OUT], &given->out) &&
           (count == ROWS || (as_taps(&given->views[ROWS], given->out.height, &given->down) &&
                              as_taps(&given->views[COLUMNS], given->out.width, &given->across)));
}

static PyObject *finish(Arguments *given, bool fits, PyObject *result) {
    while (given->held--) PyBuffer_Release(&given->views[given->held]);
    if (fits) return Py_NewRef(result);
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the pictures and taps do not fit");
    return NULL;
}

static PyObject *run_resampler(PyObject *args,
                               bool (*kernel)(const Picture *, Taps, Taps, const Picture *)) {
    Arguments given;
    Picture source;
    bool fits = hold(&given, args, ARRAYS, PyBUF_RECORDS_RO) &&
                as_picture(&given.views[SOURCE], &source) &&
                source.channels == given.out.channels && source.is_float == given.out.is_float;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        fits = kernel(&source, given.down, given.across, &given.out);
        Py_END_ALLOW_THREADS
    }
    return finish(&given, fits, Py_None);
}

static PyObject *py_resample(PyObject *module, PyObject *args) {
    return run_resampler(args, resample);
}

static PyObject *py_bilinear(PyObject *module, PyObject *args) {
    return run_resampler(args, bilinear);
}

static bool as_jpeg(const Py_buffer *file, Jpeg *jpeg) {
    return jpeg_read_header((Span){file->buf, (const uint8_t *)file->buf + file->len}, jpeg);
}

static PyObject *jpeg_size(PyObject *module, PyObject *args) {
    Py_buffer file;
    Jpeg jpeg;
    if (!PyArg_ParseTuple(args, "y*", &file)) return NULL;
    bool is_usual = as_jpeg(&file, &jpeg);
    PyBuffer_Release(&file);
    return is_usual ? Py_BuildValue("nn", jpeg.height, jpeg.width) : Py_NewRef(Py_None);
}

static bool holds_colours(const Picture *out) {
    return !out->is_float && (out->channels == 1 || out->channels == 3);
}

static PyObject *decode_jpeg(PyObject *module, PyObject *args) {
    Arguments given;
    Jpeg jpeg;
    const Picture *out = &given.out;
    bool is_done = false;
    bool fits = hold(&given, args, ROWS, PyBUF_SIMPLE) && as_jpeg(&given.views[SOURCE], &jpeg) &&
                holds_colours(out) && out->height == jpeg.height && out->width == jpeg.width;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        is_done = jpeg_decode(&jpeg, NULL, (Window){0, 0, jpeg.height, jpeg.width}, NULL, out);
        Py_END_ALLOW_THREADS
    }
    return finish(&given, fits, is_done ? Py_True : Py_False);
}

PyMethodDef image_functions[] = {
    {"resample", py_resample, METH_VARARGS, NULL},
    {"bilinear", py_bilinear, METH_VARARGS, NULL},
    {"jpeg_size", jpeg_size, METH_VARARGS, NULL},
    {"decode_jpeg", decode_jpeg, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
