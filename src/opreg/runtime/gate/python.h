// Between Python's values and the gate's. It keeps clear of `python_variable.h`, which would
// double the time of the build.

#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include "route.h"

extern __attribute__((visibility("default"))) PyObject *THPVariableClass, *ParameterClass;
__attribute__((visibility("default"))) PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace opreg {

namespace py = pybind11;

// A reference that may be dropped without the GIL.
inline std::shared_ptr<PyObject> shared(py::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* each) {
            if (!Py_IsInitialized()) return;
            py::gil_scoped_acquire gil;
            Py_DECREF(each);
          }};
}

inline py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline py::object borrowed(void* object) {
  return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(object));
}

inline c10::TensorImpl* impl_of(py::handle tensor) {
  static PyObject* name = PyUnicode_InternFromString("_cdata");
  return static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(owned(PyObject_GetAttr(tensor.ptr(), name)).ptr()));
}

inline at::TensorBase tensor_of(py::handle tensor) {
  return tensor.is_none() ? at::TensorBase() : handle_of(impl_of(tensor));
}

inline c10::ScalarType dtype_of(py::handle dtype) {
  return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

inline py::object to_python(const at::TensorBase& tensor) { return owned(THPVariable_Wrap(tensor)); }

inline py::list to_python(Route::Numbers numbers) {
  py::list list;
  for (int64_t number : numbers) list.append(number);
  return list;
}

// Moves `next` past the argument, and past a list's items.
inline py::object to_python(const Argument*& next) {
  const Argument& each = *next++;
  switch (each.kind) {
    case Argument::NONE: break;
    case Argument::TENSOR: return to_python(handle_of(&each.tensor()));
    case Argument::INTEGER: return py::int_(each.number);
    case Argument::FLOAT: return py::float_(reinterpreted<double>(each.number));
    case Argument::BOOLEAN: return py::bool_(each.number);
    case Argument::TEXT: return py::str(each.text().data(), each.text().size());
    case Argument::DTYPE: return borrowed(torch::getTHPDtype(c10::ScalarType(each.number)));
    case Argument::LAYOUT: return borrowed(torch::getTHPLayout(c10::Layout(each.number)));
    case Argument::MEMORY_FORMAT:
      return borrowed(torch::utils::getTHPMemoryFormat(c10::MemoryFormat(each.number)));
    case Argument::DEVICE:
      return owned(THPDevice_New({c10::DeviceType(each.number >> 16), c10::DeviceIndex(each.number)}));
    case Argument::GENERATOR: {
      auto* generator = static_cast<c10::GeneratorImpl*>(const_cast<void*>(each.pointer));
      using Pointer = c10::intrusive_ptr<c10::GeneratorImpl>;
      return owned(THPGenerator_Wrap(at::Generator(Pointer::reclaim_copy(generator))));
    }
    case Argument::LIST: {
      py::list items;
      for (int64_t n = 0; n < each.number; n++) items.append(to_python(next));
      return std::move(items);
    }
  }
  return py::none();
}

inline py::list to_python(const Call& call) {
  py::list values;
  for (const Argument* next = call.arguments.begin(); next != call.arguments.end();)
    values.append(to_python(next));
  return values;
}

inline py::object generator_of(const Call& call) {
  for (const Argument& each : call.arguments)
    if (const Argument* next = &each; each.kind == Argument::GENERATOR) return to_python(next);
  return py::none();
}

inline bool is_plain_tensor(PyObject* value) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  return type == THPVariableClass || type == ParameterClass;
}

inline void add(Call& call, PyObject* value) {
  if (is_plain_tensor(value)) return call.add_tensor(impl_of(value));
  if (value == Py_None) return call.add(Argument::NONE);
  if (PyBool_Check(value)) return call.add(Argument::BOOLEAN, value == Py_True);
  if (PyFloat_CheckExact(value)) return call.add_float(PyFloat_AS_DOUBLE(value));
  if (THPDtype_Check(value)) return call.add(Argument::DTYPE, int64_t(dtype_of(value)));
  if (PyUnicode_CheckExact(value)) return call.add_text(py::handle(value).cast<std::string_view>());
  if (PyLong_CheckExact(value)) {
    int overflow = 0;
    int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow ? call.add_unknown() : call.add(Argument::INTEGER, number);
  }
  if (!PyList_CheckExact(value)) return call.add_unknown();
  call.add(Argument::LIST, PyList_GET_SIZE(value));
  for (py::handle item : py::handle(value)) add(call, item.ptr());
}

}  // namespace opreg
