/* This is the Python module, which `_native.pyi` describes. Each function takes its arguments, and
 * then runs one kernel without the GIL. Only the indices within sparse arrays are taken on trust.
 */

#include "arguments.h"

enum {
    READ = PyBUF_RECORDS_RO,
    WRITE = PyBUF_RECORDS,
    SCRATCH_BYTES = sizeof(Scratch) + LINE_BYTES, /* with room to align it */
};

static const Kernels *usable[MOST_KERNELS];
static int usable_count;

#define FUNCTION(name)                                                                \
    static PyObject *call_##name(PyObject *Py_UNUSED(module), PyObject *const *given, \
                                 Py_ssize_t count)

#define WITHOUT_GIL(call, statement) \
    if (!(call).failed) {            \
        Py_BEGIN_ALLOW_THREADS       \
        statement;                   \
        Py_END_ALLOW_THREADS         \
    }

static const Kernels *take_kernels(Call *call) {
    return usable[take_integer(call, 0, usable_count - 1)];
}

static Scratch *take_scratch(Call *call) {
    uintptr_t start = (uintptr_t)take_vector(call, WRITE, UINT8, SCRATCH_BYTES);
    return (Scratch *)((start + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES);
}

static Shifted take_shifted(Call *call) {
    Shifted rows = {.values = take_matrix(call, READ, ANY, ANY)};
    rows.shift = take_optional(call, READ, FLOAT64, rows.values.columns);
    rows.weights = take_optional(call, READ, FLOAT64, rows.values.rows);
    return rows;
}

static Measures take_measures(Call *call, int flags, Matrix rows) {
    Measures measures = {.shifts = take_vector(call, flags, FLOAT64, rows.rows)};
    measures.remainders = take_vector(call, flags, FLOAT64, rows.rows);
    measures.sizes = take_vector(call, flags, FLOAT64, rows.rows);
    return measures;
}

static Sparse take_sparse(Call *call, int flags) {
    Matrix pointers = take_row(call, flags, UINT32, ANY);
    Matrix indices = take_row(call, flags, UINT32, ANY);
    Sparse sparse = {.pointers = (uint32_t *)pointers.data, .indices = (uint32_t *)indices.data};
    sparse.rows = pointers.columns - 1;
    sparse.values = take_vector(call, flags, FLOAT64, indices.columns);
    sparse.columns = take_integer(call, 0, INT32_MAX);
    bool has_end = !call->failed && sparse.rows >= 0;
    require(call, has_end && sparse.pointers[sparse.rows] == indices.columns,
            "A kernel was given sparse arrays that do not match.");
    return sparse;
}

static Split take_split(Call *call, int flags) {
    Split split = {.sparse = take_sparse(call, flags)};
    Matrix columns = take_row(call, READ, UINT32, ANY);
    split.dense_columns = (uint32_t *)columns.data;
    split.dense_count = columns.columns;
    split.dense = take_vector(call, flags, FLOAT64, split.sparse.rows * split.dense_count);
    return split;
}

static ByColumn take_index(Call *call, int flags, Sparse sparse) {
    ByColumn index = {.starts = take_vector(call, flags, UINT32, sparse.columns + 2)};
    ptrdiff_t stored = call->failed ? 0 : sparse.pointers[sparse.rows];
    index.entries = take_vector(call, flags, UINT64, 2 * stored);
    return index;
}

FUNCTION(sum_columns) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Scratch *scratch = take_scratch(&call);
    Shifted rows = take_shifted(&call);
    double *sums = take_vector(&call, WRITE, FLOAT64, rows.values.columns);
    WITHOUT_GIL(call, kernels->sum_columns(rows, sums, scratch))
    return finish(&call, Py_None);
}

FUNCTION(add_gram) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Scratch *scratch = take_scratch(&call);
    Shifted rows = take_shifted(&call);
    Matrix gram = take_doubles(&call, WRITE, ANY, rows.values.columns);
    double *sums = take_vector(&call, WRITE, FLOAT64, gram.rows);
    Arithmetic arithmetic = (Arithmetic)take_integer(&call, IN_FLOAT64, IN_INTEGERS);
    double sign = (double)take_integer(&call, -1, 1);
    require(&call, gram.rows <= least(gram.columns, WIDEST), "This Gram matrix is too tall.");
    require(&call, arithmetic != IN_INTEGERS || (size_of(rows.values.type) == 1 && !rows.weights),
            "Only unweighted bytes are multiplied as integers.");
    WITHOUT_GIL(call, kernels->add_gram(gram, rows, arithmetic, sign, sums, scratch))
    return finish(&call, Py_None);
}

FUNCTION(subtract_means) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Scratch *scratch = take_scratch(&call);
    Matrix values = take_matrix(&call, READ, ANY, ANY);
    Centring by = {.means = take_doubles(&call, READ, ANY, values.columns)};
    by.groups = take_optional(&call, READ, UINT32, values.rows);
    by.weights = take_vector(&call, READ, FLOAT64, values.rows);
    by.gaps = take_optional(&call, READ, BOOL, values.rows * values.columns);
    by.sums = take_doubles(&call, WRITE, by.means.rows, values.columns);
    by.squares = take_vector(&call, WRITE, FLOAT64, values.columns);
    Matrix out = take_doubles(&call, WRITE, values.rows, values.columns);
    ptrdiff_t last = 0;
    for (ptrdiff_t row = 0; !call.failed && by.groups && row < values.rows; row++) {
        last = most(last, by.groups[row]);
    }
    require(&call, last < by.means.rows, "A row's group has no means.");
    WITHOUT_GIL(call, kernels->subtract_means(values, by, out, scratch))
    return finish(&call, Py_None);
}

FUNCTION(add_transposed_product) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Scratch *scratch = take_scratch(&call);
    Shifted rows = take_shifted(&call);
    Matrix matrix = take_matrix(&call, READ, rows.values.rows, ANY);
    Matrix out = take_doubles(&call, WRITE, rows.values.columns, matrix.columns);
    require(&call, matrix.columns <= WIDEST, "This matrix is too wide.");
    WITHOUT_GIL(call, kernels->add_transposed_product(rows, matrix, out, scratch))
    return finish(&call, Py_None);
}

FUNCTION(map_rows) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Scratch *scratch = take_scratch(&call);
    Matrix rows = take_matrix(&call, READ, ANY, ANY);
    Affine map = {.matrix = take_matrix(&call, READ, rows.columns, ANY)};
    require_native(&call, map.matrix, FLOAT64);
    map.shift = take_optional(&call, READ, FLOAT64, rows.columns);
    map.bias = take_optional(&call, READ, FLOAT64, map.matrix.columns);
    map.ignored = take_optional(&call, READ, BOOL, rows.columns);
    Matrix out = take_matrix(&call, WRITE, rows.rows, map.matrix.columns);
    require_whole_rows(&call, out);
    require(&call, out.type >= FLOAT32 && !out.swapped, "Results must be float32 or float64.");
    Lengths lengths = {.squares = take_optional(&call, WRITE, FLOAT64, rows.rows)};
    if (lengths.squares) {
        lengths.remainder = take_vector(&call, READ, FLOAT64, rows.columns);
        lengths.gains = take_vector(&call, READ, FLOAT64, rows.columns);
    }
    bool are_finite = false;
    WITHOUT_GIL(call, are_finite = kernels->map_rows(rows, map, out, lengths, scratch))
    return finish(&call, are_finite ? Py_True : Py_False);
}

FUNCTION(add_sparse_gram) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Split tile = take_split(&call, READ);
    ptrdiff_t columns = tile.sparse.columns;
    ByColumn index = take_index(&call, READ, tile.sparse);
    Matrix gram = take_doubles(&call, WRITE, columns, columns);
    ptrdiff_t first = take_integer(&call, 0, columns), stop = take_integer(&call, first, columns);
    Totals totals = {.sums = take_vector(&call, WRITE, FLOAT64, columns)};
    totals.magnitudes = take_vector(&call, WRITE, FLOAT64, columns);
    double *products = take_vector(&call, WRITE, FLOAT64, columns);
    WITHOUT_GIL(call, kernels->add_sparse_gram(gram, tile, index, first, stop, totals, products))
    return finish(&call, Py_None);
}

FUNCTION(add_sparse_product) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Sparse sparse = take_sparse(&call, READ);
    bool turned = take_integer(&call, 0, 1);
    Matrix matrix = take_doubles(&call, READ, turned ? sparse.rows : sparse.columns, ANY);
    Matrix out = take_doubles(&call, WRITE, turned ? sparse.columns : sparse.rows, matrix.columns);
    WITHOUT_GIL(call, kernels->add_sparse_product(sparse, turned, matrix, out))
    return finish(&call, Py_None);
}

FUNCTION(unshuffle) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Matrix planes = take_row(&call, READ, UINT8, ANY);
    uint8_t *out = take_vector(&call, WRITE, UINT8, planes.columns);
    ptrdiff_t size = take_integer(&call, 1, PTRDIFF_MAX);
    WITHOUT_GIL(call, kernels->unshuffle((uint8_t *)planes.data, out, planes.columns / size, size))
    return finish(&call, Py_None);
}

FUNCTION(measure_rows) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Matrix rows = take_doubles(&call, READ, ANY, ANY);
    Measures found = take_measures(&call, WRITE, rows);
    WITHOUT_GIL(call, kernels->measure_rows(rows, found))
    return finish(&call, Py_None);
}

FUNCTION(rescale_rows) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Matrix rows = take_doubles(&call, WRITE, ANY, ANY);
    Measures by = take_measures(&call, READ, rows);
    WITHOUT_GIL(call, kernels->rescale_rows(rows, by))
    return finish(&call, Py_None);
}

FUNCTION(widen) {
    Call call = begin(given, count);
    const Kernels *kernels = take_kernels(&call);
    Matrix values = take_matrix(&call, READ, ANY, ANY);
    double *out = take_vector(&call, WRITE, FLOAT64, values.rows * values.columns);
    WITHOUT_GIL(call, kernels->widen(values, out))
    return finish(&call, Py_None);
}

FUNCTION(count_by_column) {
    Call call = begin(given, count);
    Sparse sparse = take_sparse(&call, READ);
    uint32_t *counts = take_vector(&call, WRITE, UINT32, sparse.columns);
    WITHOUT_GIL(call, count_by_column(sparse, counts))
    return finish(&call, Py_None);
}

FUNCTION(deal_columns) {
    Call call = begin(given, count);
    Sparse sparse = take_sparse(&call, READ);
    const int32_t *places = take_vector(&call, READ, INT32, sparse.columns);
    Split out = take_split(&call, WRITE);
    require(&call, out.sparse.rows == sparse.rows, "The split has another number of rows.");
    WITHOUT_GIL(call, deal_columns(sparse, places, out))
    return finish(&call, Py_None);
}

FUNCTION(index_by_column) {
    Call call = begin(given, count);
    Sparse sparse = take_sparse(&call, READ);
    ByColumn out = take_index(&call, WRITE, sparse);
    WITHOUT_GIL(call, index_by_column(sparse, out))
    return finish(&call, Py_None);
}

FUNCTION(add_upper_at) {
    Call call = begin(given, count);
    Matrix gram = take_doubles(&call, WRITE, ANY, ANY), more = take_doubles(&call, READ, ANY, ANY);
    const uint32_t *columns = take_vector(&call, READ, UINT32, more.columns);
    require(&call, more.rows <= more.columns, "This triangle is too tall.");
    WITHOUT_GIL(call, add_upper_at(gram, columns, more))
    return finish(&call, Py_None);
}

static int add_constants(PyObject *module) {
    usable_count = usable_kernels(usable);
    PyObject *names = PyTuple_New(usable_count);
    for (int at = 0; names && at < usable_count; at++) {
        PyObject *name = PyUnicode_FromString(usable[at]->name);
        if (!name || PyTuple_SetItem(names, at, name)) Py_CLEAR(names);
    }
#ifdef __FP_FAST_FMA
    PyObject *portable_is_fast = Py_True;
#else
    PyObject *portable_is_fast = Py_False;
#endif
    bool failed = PyModule_AddObjectRef(module, "KERNELS", names) ||
                  PyModule_AddObjectRef(module, "PORTABLE_IS_FAST", portable_is_fast) ||
                  PyModule_AddIntMacro(module, SCRATCH_BYTES) ||
                  PyModule_AddIntMacro(module, IN_FLOAT64) ||
                  PyModule_AddIntMacro(module, IN_FLOAT32) ||
                  PyModule_AddIntMacro(module, IN_INTEGERS);
    Py_XDECREF(names);
    return failed ? -1 : 0;
}

#define ENTRY(name) {#name, (PyCFunction)(void (*)(void))call_##name, METH_FASTCALL, NULL}

static PyMethodDef functions[] = {
    ENTRY(sum_columns),     ENTRY(add_gram),           ENTRY(map_rows),  ENTRY(unshuffle),
    ENTRY(add_sparse_gram), ENTRY(add_sparse_product), ENTRY(add_upper_at),
    ENTRY(count_by_column), ENTRY(deal_columns),       ENTRY(index_by_column),
    ENTRY(subtract_means),  ENTRY(add_transposed_product),
    ENTRY(measure_rows),    ENTRY(rescale_rows),       ENTRY(widen),
    {0},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)add_constants}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
