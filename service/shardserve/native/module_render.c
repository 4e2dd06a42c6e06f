/* The Python face of the renderer and the decode cache. Arguments are checked here. */
#include <Python.h>
#include <stdatomic.h>
#include <time.h>

#include "render.h"

#define CALL_SECONDS 0.02 /* Then a call returns, so that its task can take turns, or stop. */

static PyObject *mismatch(void) {
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the renderer's arguments do not fit");
    return NULL;
}

static Span span_of(const Py_buffer *view) {
    return (Span){view->buf, (const uint8_t *)view->buf + view->len};
}

static bool is_image_size(int64_t height, int64_t width) {
    return height > 0 && width > 0 && height * width <= MAX_PIXELS;
}

/* The cache */

/* From a tuple of its memory, a workload's number, a form and `is_eager`. Release `view` after. */
static bool as_cache(PyObject *handle, Py_buffer *view, Cache *cache) {
    unsigned workload;
    unsigned long long form;
    int is_eager;
    if (!PyArg_Parse(handle, "(w*IKp)", view, &workload, &form, &is_eager)) return false;
    if (!cache_open(cache, view->buf, (size_t)view->len, workload, form)) return false;
    cache->is_eager = is_eager;
    return true;
}

static PyObject *py_cache_begin_batch(PyObject *module, PyObject *args) {
    Py_buffer memory;
    unsigned long long name;
    long long lookups;
    Cache cache;
    if (!PyArg_ParseTuple(args, "w*KL", &memory, &name, &lookups)) return NULL;
    bool fits = cache_open(&cache, memory.buf, (size_t)memory.len, 0, 0);
    uint32_t workload = fits ? cache_begin_batch(&cache, name, lookups) : 0;
    PyBuffer_Release(&memory);
    return fits ? PyLong_FromUnsignedLong(workload) : mismatch();
}

static PyObject *read_entry(const Cache *cache, Span encoded) {
    CacheEntry entry;
    if (!cache_find(cache, cache_key(cache, encoded), &entry)) Py_RETURN_NONE;
    PyObject *copy = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)entry.size);
    if (!copy) return NULL;
    char *bytes = PyByteArray_AsString(copy);
    Py_BEGIN_ALLOW_THREADS
    memcpy(bytes, entry.data, entry.size);
    Py_END_ALLOW_THREADS
    if (cache_is_intact(cache, &entry)) return Py_BuildValue("Nnn", copy, entry.height, entry.width);
    Py_DECREF(copy);
    Py_RETURN_NONE;
}

static PyObject *py_cache_get(PyObject *module, PyObject *args) {
    PyObject *handle;
    Py_buffer memory = {0}, encoded;
    Cache cache;
    if (!PyArg_ParseTuple(args, "Oy*", &handle, &encoded)) return NULL;
    PyObject *found = as_cache(handle, &memory, &cache) ? read_entry(&cache, span_of(&encoded)) : mismatch();
    PyBuffer_Release(&memory);
    PyBuffer_Release(&encoded);
    return found;
}

static PyObject *py_cache_offer(PyObject *module, PyObject *args) {
    PyObject *handle;
    Py_buffer memory = {0}, encoded, pixels;
    int height, width;
    Cache cache;
    if (!PyArg_ParseTuple(args, "Oy*y*ii", &handle, &encoded, &pixels, &height, &width)) return NULL;
    bool fits = as_cache(handle, &memory, &cache) && is_image_size(height, width);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        CacheKey key = cache_key(&cache, span_of(&encoded));
        CacheEntry entry = {pixels.buf, (size_t)pixels.len, (size_t)height, (size_t)width};
        if (cache_wants(&cache, key, span_of(&encoded), entry.size)) cache_store(&cache, key, &entry);
        else cache_note(&cache, key);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&memory);
    PyBuffer_Release(&encoded);
    PyBuffer_Release(&pixels);
    return fits ? Py_NewRef(Py_None) : mismatch();
}

/* The renderer */

/* A call's arrays, in the order of its arguments. */
enum { DATA, STARTS, STOPS, CURSORS, SLOTS, BATCH, TRANSFORMS, OUTCOMES, NEXT, ARRAYS };

static bool as_recipe(PyObject *fields, Recipe *recipe) {
    Cropping *c = &recipe->cropping;
    Py_ssize_t prefix_size;
    if (!PyArg_Parse(fields, "(ip(ii)ii(dd)(dd)y#ipip(ii)pp)", &c->fit, &c->flip, &c->size[0],
                     &c->size[1], &c->short_side, &c->padding, &c->area[0], &c->area[1],
                     &c->aspect[0], &c->aspect[1], &c->draws_prefix.at, &prefix_size,
                     &recipe->method.interpolation, &recipe->method.antialias, &recipe->channels,
                     &recipe->is_planar, &recipe->raw_size[0], &recipe->raw_size[1],
                     &recipe->is_raw_planar, &recipe->decodes_jpeg))
        return false;
    c->draws_prefix.end = c->draws_prefix.at + prefix_size;
    int channels = recipe->channels;
    return is_image_size(c->size[0], c->size[1]) && c->short_side >= 0 && c->aspect[0] > 0 &&
           (unsigned)recipe->method.interpolation <= AREA &&
           (channels == 1 || channels == 3 || (channels == 4 && !recipe->decodes_jpeg)) &&
           (!recipe->raw_size[0] || is_image_size(recipe->raw_size[0], recipe->raw_size[1]));
}

static bool holds_words(const Py_buffer *view, size_t count) {
    return (size_t)view->len == 8 * count && view->itemsize == 8 && (uintptr_t)view->buf % 8 == 0;
}

static bool arrays_agree(const Py_buffer *views) {
    size_t count = (size_t)views[OUTCOMES].len;
    return holds_words(&views[STARTS], count) && holds_words(&views[STOPS], count) &&
           holds_words(&views[CURSORS], 2 * count) && holds_words(&views[SLOTS], count) &&
           holds_words(&views[TRANSFORMS], TRANSFORM_FIELDS * count) && holds_words(&views[NEXT], 1);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Calls on several threads share a batch, by taking the number of each image from NEXT. */
static bool render_for_a_while(const Recipe *recipe, const Cache *cache, const Py_buffer *views) {
    const uint8_t *data = views[DATA].buf;
    const size_t *starts = views[STARTS].buf, *stops = views[STOPS].buf, *slots = views[SLOTS].buf;
    const int64_t *cursors = views[CURSORS].buf;
    uint8_t *batch = views[BATCH].buf, *outcomes = views[OUTCOMES].buf;
    double *transforms = views[TRANSFORMS].buf, end = seconds() + CALL_SECONDS;
    _Atomic size_t *next = views[NEXT].buf;
    size_t size = image_bytes(recipe), slot_count = (size_t)views[BATCH].len / size, i;
    Renderer renderer = {recipe, cache};
    bool fits = true;
    while ((i = atomic_fetch_add(next, 1)) < (size_t)views[OUTCOMES].len) {
        fits = starts[i] <= stops[i] && stops[i] <= (size_t)views[DATA].len && slots[i] < slot_count;
        if (!fits) break;
        outcomes[i] = (uint8_t)render_image(&renderer, (Span){data + starts[i], data + stops[i]},
                                            cursors + 2 * i, batch + slots[i] * size,
                                            transforms + TRANSFORM_FIELDS * i);
        if (seconds() > end) break;
    }
    renderer_close(&renderer);
    return fits;
}

static PyObject *render_images(PyObject *module, PyObject *args) {
    PyObject *fields, *handle;
    Py_buffer memory = {0}, v[ARRAYS];
    Recipe recipe;
    Cache cache;
    if (!PyArg_ParseTuple(args, "OOy*y*y*y*y*w*w*w*w*", &fields, &handle, &v[DATA], &v[STARTS],
                          &v[STOPS], &v[CURSORS], &v[SLOTS], &v[BATCH], &v[TRANSFORMS],
                          &v[OUTCOMES], &v[NEXT]))
        return NULL;
    bool fits = as_recipe(fields, &recipe) && arrays_agree(v) &&
                (handle == Py_None || as_cache(handle, &memory, &cache));
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        fits = render_for_a_while(&recipe, handle == Py_None ? NULL : &cache, v);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&memory);
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(&v[i]);
    return fits ? Py_NewRef(Py_None) : mismatch();
}

PyMethodDef render_functions[] = {
    {"cache_begin_batch", py_cache_begin_batch, METH_VARARGS, NULL},
    {"cache_get", py_cache_get, METH_VARARGS, NULL},
    {"cache_offer", py_cache_offer, METH_VARARGS, NULL},
    {"render_images", render_images, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
