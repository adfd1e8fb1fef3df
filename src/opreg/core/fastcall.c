// The two parts of a cached call that cost most in Python: describing its tensors, and packing the
// kernel's arguments. This needs only Python's headers, so it builds in a fraction of a second;
// fastcall.py passes in the addresses of the PyTorch and CUDA functions that it calls.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

// ---- describe ----------------------------------------------------------------------------------

// From PyTorch's stable C interface. Each takes an `at::Tensor*`, and returns 0 on success.
typedef int32_t (*Getter)(void *tensor, void *result);
static struct { Getter data_ptr, dim, sizes, strides, dtype, device_type, device_index; } get;
static PyObject *tensor_type, *dtype_type, *impl_attribute;

enum Tag { TENSOR, LIST, INTEGER, BOOLEAN, FLOAT, SINGLETON };
enum Outcome { FAILED = -1, DESCRIBED, UNKNOWN };

typedef struct {
  int64_t *words;
  size_t count, capacity;
} Key;

static int append(Key *key, const int64_t *words, size_t count) {
  if (count == 0) return DESCRIBED;
  if (key->count + count > key->capacity) {
    size_t capacity = 2 * (key->count + count) + 32;
    int64_t *grown = PyMem_Realloc(key->words, capacity * sizeof *grown);
    if (!grown) return PyErr_NoMemory(), FAILED;
    key->words = grown;
    key->capacity = capacity;
  }
  memcpy(key->words + key->count, words, count * sizeof *words);
  key->count += count;
  return DESCRIBED;
}

static int describe_tensor(Key *key, PyObject *tensor, PyObject *addresses) {
  PyObject *number = PyObject_GetAttr(tensor, impl_attribute);
  if (!number) return FAILED;
  void *impl = PyLong_AsVoidPtr(number);  // an at::Tensor is this one pointer
  Py_DECREF(number);
  if (!impl) return PyErr_Occurred() ? FAILED : UNKNOWN;

  void *data;
  int64_t rank, *sizes, *strides;
  int32_t dtype, device_type, device_index;
  if (get.data_ptr(&impl, &data) || get.dim(&impl, &rank) || get.sizes(&impl, &sizes) ||
      get.strides(&impl, &strides) || get.dtype(&impl, &dtype) ||
      get.device_type(&impl, &device_type) || get.device_index(&impl, &device_index))
    return UNKNOWN;

  PyObject *address = PyLong_FromVoidPtr(data);
  int failed = !address || PyList_Append(addresses, address);
  Py_XDECREF(address);
  int64_t head[] = {TENSOR, rank, dtype, device_type, device_index, (uintptr_t)data & 15};
  failed = failed || append(key, head, 6) || append(key, sizes, rank) || append(key, strides, rank);
  return failed ? FAILED : DESCRIBED;
}

static int describe_value(Key *key, PyObject *value, PyObject *addresses) {
  if (PyObject_TypeCheck(value, (PyTypeObject *)tensor_type))
    return describe_tensor(key, value, addresses);
  if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
    int outcome = append(key, (int64_t[]){LIST, Py_SIZE(value)}, 2);
    for (Py_ssize_t i = 0; outcome == DESCRIBED && i < Py_SIZE(value); i++)
      outcome = describe_value(key, PySequence_Fast_GET_ITEM(value, i), addresses);
    return outcome;
  }
  if (value == Py_None || Py_IS_TYPE(value, (PyTypeObject *)dtype_type))
    return append(key, (int64_t[]){SINGLETON, (intptr_t)value}, 2);
  if (PyFloat_CheckExact(value)) {
    union { double number; int64_t bits; } same = {PyFloat_AS_DOUBLE(value)};
    return append(key, (int64_t[]){FLOAT, same.bits}, 2);
  }
  if (PyBool_Check(value)) return append(key, (int64_t[]){BOOLEAN, value == Py_True}, 2);
  if (!PyLong_CheckExact(value)) return UNKNOWN;
  int overflow;
  int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow ? UNKNOWN : append(key, (int64_t[]){INTEGER, integer}, 2);
}

// describe(values, addresses): a cache key, or None where only the Python version can tell.
static PyObject *describe(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  if (count != 2 || !PyList_CheckExact(args[1]))
    return PyErr_Format(PyExc_TypeError, "describe takes values and a list");
  Key key = {0};
  PyObject *result = NULL;
  int outcome = describe_value(&key, args[0], args[1]);
  if (outcome == DESCRIBED)
    result = PyBytes_FromStringAndSize((char *)key.words, key.count * sizeof *key.words);
  else if (outcome == UNKNOWN && !PyList_SetSlice(args[1], 0, PY_SSIZE_T_MAX, NULL))
    result = Py_NewRef(Py_None);
  PyMem_Free(key.words);
  return result;
}

// set_up(getters, tensor_type, dtype_type, impl_attribute)
static PyObject *set_up(PyObject *self, PyObject *args) {
  const char *getters;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "y#OOU", &getters, &size, &tensor_type, &dtype_type, &impl_attribute))
    return NULL;
  if (size != sizeof get) return PyErr_Format(PyExc_ValueError, "wrong number of getters");
  memcpy(&get, getters, sizeof get);
  Py_INCREF(args);  // keeps the objects for good
  Py_RETURN_NONE;
}

// ---- launch ------------------------------------------------------------------------------------

#define MAX_PARAMETERS 512

typedef struct {
  int (*get_context)(void **);
  int (*set_context)(void *);
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                void *, void **, void **);
  void *context, *function;
  uint64_t threads, shared_bytes;
  uint64_t arguments, parameters;  // those past the arguments are scratch pointers, left null
} Kernel;

typedef struct {
  int64_t values[MAX_PARAMETERS];  // a 32-bit parameter reads the low half
  size_t count;
} Arguments;

// Flatten nested tuples of integers. With `addresses`, each is a position in that list.
static int pack(Arguments *packed, PyObject *value, PyObject *addresses) {
  if (PyTuple_Check(value)) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); i++)
      if (pack(packed, PyTuple_GET_ITEM(value, i), addresses)) return -1;
    return 0;
  }
  int64_t integer = PyLong_AsLongLong(value);
  if (integer == -1 && PyErr_Occurred()) return -1;
  if (addresses) {
    Py_ssize_t position = integer < 0 ? integer + Py_SIZE(addresses) : integer;
    PyObject *address = PyList_GetItem(addresses, position);
    if (!address) return -1;
    integer = (intptr_t)PyLong_AsVoidPtr(address);
    if (!integer && PyErr_Occurred()) return -1;
  }
  if (packed->count < MAX_PARAMETERS) packed->values[packed->count] = integer;
  packed->count++;
  return 0;
}

// launch(kernel, stream_of, device_index, programs, pointers, scalars, addresses)
static PyObject *launch(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  Kernel kernel;
  if (count != 7 || !PyBytes_Check(args[0]) || Py_SIZE(args[0]) != sizeof kernel)
    return PyErr_Format(PyExc_TypeError, "launch takes a kernel and six more arguments");
  memcpy(&kernel, PyBytes_AS_STRING(args[0]), sizeof kernel);

  Arguments packed;
  packed.count = 0;
  if (pack(&packed, args[4], args[6]) || pack(&packed, args[5], NULL)) return NULL;
  if (packed.count != kernel.arguments || kernel.parameters > MAX_PARAMETERS)
    return PyErr_Format(PyExc_TypeError, "the arguments do not fit the compiled kernel");
  void *parameters[MAX_PARAMETERS];
  for (size_t i = 0; i < kernel.parameters; i++) {
    if (i >= kernel.arguments) packed.values[i] = 0;
    parameters[i] = &packed.values[i];
  }

  PyObject *handle = PyObject_CallOneArg(args[1], args[2]);
  if (!handle) return NULL;
  void *stream = PyLong_AsVoidPtr(handle);
  Py_DECREF(handle);
  unsigned programs = PyLong_AsUnsignedLong(args[3]);
  if (PyErr_Occurred()) return NULL;

  int status;
  Py_BEGIN_ALLOW_THREADS  // a full queue blocks
  void *context = NULL;   // none yet, on a thread that has not used the device
  status = kernel.get_context(&context);
  if (!status && !context) status = kernel.set_context(kernel.context);
  if (!status)
    status = kernel.launch(kernel.function, programs, 1, 1, kernel.threads, 1, 1,
                           kernel.shared_bytes, stream, parameters, NULL);
  Py_END_ALLOW_THREADS
  if (status == 710)
    return PyErr_Format(PyExc_RuntimeError, "CUDA error: device-side assert triggered");
  if (status) return PyErr_Format(PyExc_RuntimeError, "CUDA error %d at a kernel launch", status);
  Py_RETURN_NONE;
}

// CUDA's CUlaunchAttribute and CUlaunchConfig.
typedef struct {
  int id;
  union { int flag; uint64_t room[8]; } value;
} Attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  Attribute *attributes;
  unsigned count;
} Config;

enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
static int (*launch_with_config)(const Config *, void *, void **, void **);

// Stands in for cuLaunchKernel, for a kernel that may start before the last one ends.
static int launch_early(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared_bytes, void *stream,
                        void **parameters, void **extra) {
  Attribute early = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  Config config = {{gx, gy, gz}, {bx, by, bz}, shared_bytes, stream, &early, 1};
  return launch_with_config(&config, function, parameters, extra);
}

// early_launch(address of cuLaunchKernelEx): the address of `launch_early`
static PyObject *early_launch(PyObject *self, PyObject *address) {
  launch_with_config = PyLong_AsVoidPtr(address);
  return PyErr_Occurred() ? NULL : PyLong_FromVoidPtr(launch_early);
}

static PyMethodDef methods[] = {
    {"early_launch", early_launch, METH_O, NULL},
    {"set_up", set_up, METH_VARARGS, NULL},
    {"describe", (PyCFunction)(void (*)(void))describe, METH_FASTCALL, NULL},
    {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "opreg_fastcall", NULL, -1, methods};

PyMODINIT_FUNC PyInit_opreg_fastcall(void) { return PyModule_Create(&module); }
