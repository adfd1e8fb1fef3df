// Replays for functions such as `opreg.moe_sum`, which do not pass through the dispatcher.

#pragma once

#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "verdicts.h"

namespace opreg {

// A function's positional arguments.
class DirectCall {
 public:
  explicit DirectCall(const py::tuple& args) {
    is_plain_ = (c10::impl::tls_local_dispatch_key_set().included_ | c10::default_included_set) ==
                c10::default_included_set;
    for (py::handle arg : args) is_plain_ = is_plain_ && add(arg.ptr());
    is_plain_ = is_plain_ && !metadata_.refusal;
  }

  bool is_new_to(const Verdicts& verdicts) const { return is_plain_ && !verdicts.find(metadata_); }

  void remember(Verdicts& verdicts, Verdicts::Verdict replay) const {
    if (is_plain_) verdicts.add(metadata_.with_numbers(), std::move(replay));
  }

  // The results, or None if Python must see the call.
  py::object replay(const Verdicts& verdicts) const {
    auto found = is_plain_ && !recording ? verdicts.find(metadata_) : std::nullopt;
    if (!found || !*found) return py::none();
    torch::jit::Stack stack;
    {
      py::gil_scoped_release released;
      (*found)->run(tensors_, 0, stack);
    }
    py::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); i++) results[i] = py::cast(stack[i].toTensor());
    return stack.size() == 1 ? py::object(results[0]) : py::object(results);
  }

 private:
  Tensors tensors_;
  Metadata metadata_;
  bool is_plain_;  // nothing but a kernel would act on the call

  bool add(PyObject* arg) {
    if (THPVariable_CheckExact(arg)) return add(THPVariable_Unpack(arg));
    if (arg == Py_None) {
      metadata_.add(c10::IValue());
    } else if (PyBool_Check(arg)) {
      metadata_.add(c10::IValue(arg == Py_True));
    } else if (PyFloat_CheckExact(arg)) {
      metadata_.add(c10::IValue(PyFloat_AS_DOUBLE(arg)));
    } else if (PyLong_CheckExact(arg)) {
      int overflow = 0;
      metadata_.add(c10::IValue(int64_t(PyLong_AsLongLongAndOverflow(arg, &overflow))));
      return !overflow;
    } else if (THPDtype_Check(arg)) {
      metadata_.add_dtype(reinterpret_cast<THPDtype*>(arg)->scalar_type);
    } else if (PyUnicode_CheckExact(arg)) {
      metadata_.add(c10::IValue(py::cast<std::string>(arg)));
    } else {
      return false;
    }
    return true;
  }

  bool add(const at::Tensor& tensor) {
    auto keys = tensor.key_set();
    auto backend = keys.highestBackendKey();
    if (backend == c10::BackendComponent::MetaBit) return false;
    auto plain =
        plain_keys(c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, backend));
    if ((keys | plain) != plain || tensor._fw_grad(0).defined()) return false;
    if (tensor.requires_grad() && c10::GradMode::is_enabled()) return false;
    tensors_.push_back(&tensor);
    metadata_.add(tensor);
    metadata_.key.push_back(int64_t(backend));
    return true;
  }
};

}  // namespace opreg
