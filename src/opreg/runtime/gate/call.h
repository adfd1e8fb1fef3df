// A boxed call's arguments: as tensors, as a size, as a cache key, and as Python values.

#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/llvmMathExtras.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "size.h"

namespace opreg {

using Values = c10::ArrayRef<c10::IValue>;
using Tensors = c10::SmallVector<const at::Tensor*, 8>;
using Key = c10::SmallVector<int64_t, 48>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (int64_t word : key) hash = (hash << 7 | hash >> 57) + word * 0x9E3779B97F4A7C15;
    return hash;
  }
};

// The keys of a tensor that only autograd and autocast act on before a kernel at `key`.
inline c10::DispatchKeySet plain_keys(c10::DispatchKey key) {
  auto backend = c10::toBackendComponent(key);
  return c10::DispatchKeySet(key) | c10::getAutogradRelatedKeySetFromBackend(backend) |
         c10::getAutocastRelatedKeySetFromBackend(backend);
}

// What an overload's schema says, worked out once.
struct Signature {
  struct Parameter {
    std::string keyword;  // empty for a positional one
    c10::TypeKind kind;   // dtypes, layouts and memory formats are boxed as integers
    bool takes_number;
  };
  std::vector<Parameter> parameters;
  Reach reach;
  c10::DispatchKeySet plain;

  Signature(const c10::FunctionSchema& schema, c10::DispatchKey key, bool takes_numbers,
            Reach reach)
      : reach(reach), plain(plain_keys(key)) {
    for (const auto& argument : schema.arguments()) {
      c10::TypePtr type = argument.real_type();
      if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
      std::string keyword = argument.is_out()       ? "out"
                            : argument.kwarg_only() ? argument.name()
                                                    : "";
      parameters.push_back({keyword, type->kind(), takes_numbers && !argument.alias_info()});
    }
  }
};

inline c10::IValue number_in(const at::Tensor& tensor) {
  const void* data = tensor.const_data_ptr();
  switch (tensor.scalar_type()) {
    case at::kDouble: return *static_cast<const double*>(data);
    case at::kLong: return *static_cast<const int64_t*>(data);
    case at::kBool: return *static_cast<const bool*>(data);
    default: return c10::complex<double>();  // stands for any number that kernels do not take
  }
}

// A key that is equal for two calls only if a planner would be told the same.
class Metadata {
 public:
  Key key;                               // with the types of the numbers that are operands
  c10::SmallVector<int64_t, 4> numbers;  // and their values
  const char* refusal = nullptr;

  // A rough key has each tensor's first size only to the next power of two.
  explicit Metadata(bool is_rough = false) : is_rough_(is_rough) {
    const auto& context = at::globalContext();
    key.push_back(context.deterministicAlgorithms() |
                  context.deterministicAlgorithmsWarnOnly() << 1 |
                  int64_t(c10::get_default_dtype_as_scalartype()) << 2);
  }

  Key with_numbers() const {
    Key whole = key;
    whole.append(numbers.begin(), numbers.end());
    return whole;
  }

  // `value` is a `Scalar` in the schema, and not a dim or a size.
  void add_operand(const c10::IValue& value) {
    if (value.isDouble()) {
      double number = value.toDouble();
      key.push_back(FLOAT);
      std::memcpy(&numbers.emplace_back(), &number, sizeof number);
    } else if (value.isInt()) {
      key.push_back(INTEGER_OPERAND);
      numbers.push_back(value.toInt());
    } else {
      add(value);
    }
  }

  void add_list_of(size_t length) { key.append({LIST, int64_t(length)}); }

  void add_dtype(at::ScalarType dtype) { key.append({DTYPE, int64_t(dtype)}); }

  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      key.push_back(NONE);
    } else if (is_number(tensor)) {
      add_operand(number_in(tensor));
    } else if (!tensor.has_storage() || (tensor.numel() && !tensor.storage().data())) {
      refusal = "a tensor has no memory";
    } else {
      int64_t misalignment = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) & 15;
      key.push_back(TENSOR | misalignment << 8 | int64_t(tensor.scalar_type()) << 16 |
                    int64_t(uint16_t(tensor.device().index())) << 24 | tensor.dim() << 40);
      size_t first = key.size();
      key.append(tensor.sizes().begin(), tensor.sizes().end());
      if (is_rough_ && tensor.dim()) key[first] = c10::llvm::Log2_64_Ceil(key[first]);
      key.append(tensor.strides().begin(), tensor.strides().end());
    }
  }

  void add(const c10::IValue& value) {
    if (value.isTensor()) {
      add(value.toTensor());
    } else if (value.isNone()) {
      key.push_back(NONE);
    } else if (value.isInt()) {
      key.append({INTEGER, value.toInt()});
    } else if (value.isBool()) {
      key.append({BOOLEAN, value.toBool()});
    } else if (value.isDouble()) {
      add_operand(value);
    } else if (value.isList()) {
      add_list_of(value.toListRef().size());
      for (const auto& item : value.toListRef()) add(item);
    } else if (value.isString()) {
      const std::string& text = value.toStringRef();
      key.append({STRING, int64_t(text.size())});
      key.append(text.begin(), text.end());
    } else if (value.isDevice()) {
      key.append({DEVICE, int64_t(value.toDevice().type()), value.toDevice().index()});
    } else {
      refusal = "an argument is of a type that kernels do not take";
    }
  }

 private:
  bool is_rough_;

  enum Tag : int64_t {
    NONE,
    TENSOR,
    LIST,
    INTEGER,
    INTEGER_OPERAND,
    FLOAT,
    BOOLEAN,
    STRING,
    DTYPE,
    DEVICE
  };
};

class Call {
 public:
  Tensors tensors;                // in the order that launches count them
  const char* refusal = nullptr;  // why no planner may see the call

  Call(const Signature& signature, const torch::jit::Stack& stack)
      : signature_(signature), values_(torch::jit::last(stack, signature.parameters.size())) {
    for (size_t i = 0; i < values_.size(); i++)
      collect(values_[i], signature.parameters[i].takes_number);
    if (tensors.empty() && !refusal) refusal = "there are no tensors";
  }

  double bytes() const {
    Size size(signature_.reach);
    for (const at::Tensor* tensor : tensors) size.add(*tensor);
    for (const auto& value : values_) {
      if (value.isInt()) size.add_dim(value.toInt());
      auto items = value.isList() ? value.toListRef() : Values();
      for (size_t i = 0; i < items.size(); i++)
        if (items[i].isTensor() && items[i].toTensor().defined()) size.add_dim(i);
    }
    return size.bytes();
  }

  // Whether all tensors are contiguous, and alike in shape and dtype.
  bool is_dense() const {
    return std::all_of(tensors.begin(), tensors.end(), [&](const at::Tensor* tensor) {
      return tensor->is_contiguous() && tensor->sizes() == tensors[0]->sizes() &&
             tensor->dtype() == tensors[0]->dtype();
    });
  }

  void describe(Metadata& metadata) {
    for (size_t i = 0; i < values_.size(); i++) {
      if (signature_.parameters[i].kind == c10::TypeKind::NumberType)
        metadata.add_operand(values_[i]);
      else metadata.add(values_[i]);
    }
    refusal = metadata.refusal;
  }

  Key rough_key() {
    Metadata rough(true);
    describe(rough);
    return rough.key;
  }

  std::pair<py::list, py::dict> to_python() const {
    py::list args;
    py::dict kwargs;
    for (size_t i = 0; i < values_.size(); i++) {
      const auto& parameter = signature_.parameters[i];
      py::object value = convert(values_[i], parameter.kind);
      if (parameter.keyword.empty()) args.append(value);
      else kwargs[parameter.keyword.c_str()] = value;
    }
    return {args, kwargs};
  }

 private:
  const Signature& signature_;
  Values values_;

  void collect(const c10::IValue& value, bool takes_number) {
    if (value.isList()) {
      for (const auto& item : value.toListRef()) collect(item, false);
    } else if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      if (is_number(tensor)) {
        if (!takes_number) refusal = "a Python number stands for a tensor";
      } else if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        refusal = "a Python number has been put on the device";
      } else if ((tensor.key_set() | signature_.plain) == signature_.plain) {
        tensors.push_back(&tensor);
      } else if (tensor.key_set().highestBackendKey() != signature_.plain.highestBackendKey()) {
        refusal = "the tensors are on different devices";
      } else {
        refusal = "a tensor is named, lazily conjugated, negated or zero, or of a subclass";
      }
    }
  }

  static py::object convert(const c10::IValue& value, c10::TypeKind kind) {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      return is_number(tensor) ? convert(number_in(tensor), kind) : py::cast(tensor);
    }
    if (value.isInt()) {
      if (kind == c10::TypeKind::ScalarTypeType)
        return borrow(torch::getTHPDtype(value.toScalarType()));
      if (kind == c10::TypeKind::LayoutType) return borrow(torch::getTHPLayout(value.toLayout()));
      if (kind == c10::TypeKind::MemoryFormatType) return py::cast(value.toMemoryFormat());
      return py::int_(value.toInt());
    }
    if (value.isBool()) return py::bool_(value.toBool());
    if (value.isDouble()) return py::float_(value.toDouble());
    if (value.isString()) return py::str(value.toStringRef());
    if (value.isDevice()) return py::cast(value.toDevice());
    if (!value.isList()) return py::none();
    py::list items;
    for (const auto& item : value.toListRef()) items.append(convert(item, kind));
    return std::move(items);
  }

  static py::object borrow(void* object) {
    return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(object));
  }
};

}  // namespace opreg
