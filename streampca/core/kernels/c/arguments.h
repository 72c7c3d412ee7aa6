/* This turns the arguments of a call from Python into the kernels' own types.
 *
 * Every shape and type is checked here. The first fault sets an exception and makes the later
 * conversions do nothing, so a function converts all of its arguments and then looks once.
 */
#pragma once

#include <Python.h>
#include <string.h>

#include "kernels.h"

enum { MOST_ARRAYS = 12, ANY = -1 };

/* A call takes its arguments in order, and holds their buffers until `finish`. */
typedef struct {
    PyObject *const *next, *const *end;
    Py_buffer buffers[MOST_ARRAYS];
    int held;
    bool failed;
} Call;

static Call begin(PyObject *const *arguments, Py_ssize_t count) {
    return (Call){.next = arguments, .end = arguments + count};
}

static bool require(Call *call, bool condition, const char *fault) {
    if (!condition && !call->failed && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, fault);
    call->failed |= !condition;
    return !call->failed;
}

static PyObject *finish(Call *call, PyObject *result) {
    while (call->held) PyBuffer_Release(&call->buffers[--call->held]);
    return call->failed ? NULL : Py_NewRef(result);
}

static bool has_next(Call *call) {
    return require(call, call->next < call->end, "A kernel was given too few arguments.");
}

/* Pass over the next argument if it is None, and tell whether it was. */
static bool take_none(Call *call) {
    bool is_none = has_next(call) && *call->next == Py_None;
    call->next += is_none;
    return is_none;
}

static ptrdiff_t take_integer(Call *call, ptrdiff_t least_value, ptrdiff_t most_value) {
    ptrdiff_t value = has_next(call) ? PyLong_AsSsize_t(*call->next++) : least_value;
    bool is_inside = !PyErr_Occurred() && least_value <= value && value <= most_value;
    require(call, is_inside, "A kernel was given a number out of range.");
    return call->failed ? least_value : value;
}

/* Find the type that a buffer's format names, or return ANY. */
static int type_of(const Py_buffer *buffer) {
    static const char *const codes[] = {
        [BOOL] = "?",     [INT8] = "b",    [UINT8] = "B",   [INT16] = "h",
        [UINT16] = "H",   [INT32] = "il",  [UINT32] = "IL", [INT64] = "lq",
        [UINT64] = "LQ",  [FLOAT16] = "e", [FLOAT32] = "f", [FLOAT64] = "d",
    };
    const char *code = buffer->format + strspn(buffer->format, "@=<>!^");
    for (int type = BOOL; type <= FLOAT64 && strlen(code) == 1; type++) {
        if (strchr(codes[type], *code) && size_of(type) == buffer->itemsize) return type;
    }
    return ANY;
}

/* Take an array of numbers with any strides. One with a single axis becomes one row. */
static Matrix take_array(Call *call, int flags, int axes) {
    Py_buffer *buffer = &call->buffers[call->held];
    if (!has_next(call)) return (Matrix){0};
    call->failed = PyObject_GetBuffer(*call->next++, buffer, flags) != 0;
    if (call->failed) return (Matrix){0};
    call->held++;
    int type = type_of(buffer), last = axes - 1;
    if (!require(call, type != ANY && buffer->ndim == axes, "A kernel cannot read this array.")) {
        return (Matrix){0};
    }
    return (Matrix){
        .data = buffer->buf,
        .rows = last ? buffer->shape[0] : 1,
        .columns = buffer->shape[last],
        .row_step = last ? buffer->strides[0] : 0,
        .column_step = buffer->shape[last] > 1 ? buffer->strides[last] : buffer->itemsize,
        .type = type,
        .swapped = strchr(IS_LITTLE_ENDIAN ? ">!" : "<", buffer->format[0]) != NULL,
    };
}

static bool fits(ptrdiff_t length, ptrdiff_t wanted) { return wanted == ANY || length == wanted; }

static Matrix take_matrix(Call *call, int flags, ptrdiff_t rows, ptrdiff_t columns) {
    Matrix matrix = take_array(call, flags, 2);
    require(call, fits(matrix.rows, rows) && fits(matrix.columns, columns),
            "A kernel was given a matrix of the wrong shape.");
    return matrix;
}

/* Require values of `type` that C can point to: aligned, and in this machine's byte order. */
static void require_native(Call *call, Matrix matrix, Type type) {
    uintptr_t places = (uintptr_t)matrix.data | (uintptr_t)(matrix.row_step | matrix.column_step);
    bool is_aligned = places % (uintptr_t)size_of(type) == 0 || matrix.rows * matrix.columns == 0;
    require(call, matrix.type == type && !matrix.swapped && is_aligned,
            "A kernel was given an array of the wrong type.");
}

static void require_whole_rows(Call *call, Matrix matrix) {
    require(call, matrix.column_step == size_of(matrix.type) || matrix.rows == 0,
            "A kernel needs each of these rows to be contiguous.");
}

/* Take a float64 matrix, each of whose rows is contiguous. */
static Matrix take_doubles(Call *call, int flags, ptrdiff_t rows, ptrdiff_t columns) {
    Matrix matrix = take_matrix(call, flags, rows, columns);
    require_native(call, matrix, FLOAT64);
    require_whole_rows(call, matrix);
    return matrix;
}

static Matrix take_row(Call *call, int flags, Type type, ptrdiff_t length) {
    Matrix row = take_array(call, flags, 1);
    require_native(call, row, type);
    require_whole_rows(call, row);
    require(call, fits(row.columns, length), "A kernel was given a vector of the wrong length.");
    return row;
}

static void *take_vector(Call *call, int flags, Type type, ptrdiff_t length) {
    return take_row(call, flags, type, length).data;
}

static void *take_optional(Call *call, int flags, Type type, ptrdiff_t length) {
    return take_none(call) ? NULL : take_vector(call, flags, type, length);
}
