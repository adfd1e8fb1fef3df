// A call's arguments, in one form whether they came unboxed, boxed or from Python.

#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/SmallVector.h>

#include <cstring>
#include <string_view>

#include "size.h"

namespace opreg {

using Key = c10::SmallVector<int64_t, 32>;

template <class To, class From>
To reinterpreted(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// The keys of a tensor that only autograd and autocast act on before a kernel of `backend`.
inline c10::DispatchKeySet plain_keys(c10::BackendComponent backend) {
  auto dense = c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, backend);
  return c10::DispatchKeySet(dense) | c10::getAutogradRelatedKeySetFromBackend(backend) |
         c10::getAutocastRelatedKeySetFromBackend(backend);
}

struct Argument {
  enum Kind : uint8_t {
    NONE,
    TENSOR,
    INTEGER,
    FLOAT,  // the bits of a double
    BOOLEAN,
    LIST,  // its length; the items follow
    DTYPE,
    LAYOUT,
    MEMORY_FORMAT,
    DEVICE,
    TEXT,       // its length, and `pointer`
    GENERATOR,  // its device's type, and `pointer`
  };
  Kind kind;
  int64_t number = 0;
  const void* pointer = nullptr;

  c10::TensorImpl& tensor() const {
    return *static_cast<c10::TensorImpl*>(const_cast<void*>(pointer));
  }
  std::string_view text() const { return {static_cast<const char*>(pointer), size_t(number)}; }
};

// It borrows everything from the caller.
class Call {
 public:
  c10::SmallVector<Argument, 16> arguments;
  c10::SmallVector<c10::TensorImpl*, 8> tensors;  // in the order that launches count them
  const char* refusal = nullptr;                  // why no planner may see the call

  Call(c10::BackendComponent backend, bool takes_numbers)
      : plain_(plain_keys(backend)), takes_numbers_(takes_numbers) {}

  void add(Argument::Kind kind, int64_t number = 0) { arguments.push_back({kind, number}); }
  void add_float(double number) { add(Argument::FLOAT, reinterpreted<int64_t>(number)); }
  void add_text(std::string_view text) {
    arguments.push_back({Argument::TEXT, int64_t(text.size()), text.data()});
  }
  void add_generator(const at::Generator& generator) {
    if (!generator.defined()) return add(Argument::NONE);
    int64_t type = int64_t(generator.device().type());
    arguments.push_back({Argument::GENERATOR, type, generator.unsafeGetGeneratorImpl()});
  }
  void add_unknown() {
    refusal = "an argument is of a type that kernels do not take";
    add(Argument::NONE);
  }
  void add_tensor(c10::TensorImpl* tensor);

  Size size(Bound bound) const;

  // A trace of such a call takes its sizes as given, and follows only floats, as a learning rate.
  bool is_long() const { return tensors.size() > LONG_LIST + 1; }

  // `key` is what a trace takes as given. `inputs` are the sizes, strides and numbers, in the
  // order in which `trace.py` numbers them.
  void describe(Key& key, Key& inputs) const;

 private:
  c10::DispatchKeySet plain_;
  bool takes_numbers_;

  void add_number(const c10::TensorImpl& wrapped);
};

}  // namespace opreg
