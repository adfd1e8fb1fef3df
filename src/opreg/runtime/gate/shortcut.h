// Unboxed entrances. Boxing a call costs up to 1 µs, and takes the GIL for a tensor that only Python
// refers to. `build.py` lists the registry's overloads for `add_shortcuts`, in several units.

#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/boxing/KernelFunction.h>

#include "gate.h"

namespace opreg {

using Indices = c10::List<std::optional<at::Tensor>>;

template <class Value>
C10_ALWAYS_INLINE void measure(Size& size, const Value& value) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    size.add(*value.unsafeGetTensorImpl());
  } else if constexpr (std::is_same_v<Value, std::optional<at::Tensor>>) {
    if (value) measure(size, *value);
  } else if constexpr (std::is_same_v<Value, at::ITensorListRef> ||
                       std::is_same_v<Value, at::TensorList>) {
    for (const at::Tensor& tensor : value) size.add_item(*tensor.unsafeGetTensorImpl(), 0);
  } else if constexpr (std::is_same_v<Value, Indices>) {
    for (size_t place = 0; place < value.size(); place++)
      if (auto index = value.get(place)) size.add_item(*index->unsafeGetTensorImpl(), place);
  } else if constexpr (std::is_same_v<Value, int64_t>) {
    size.add_dim(value);
  }
}

template <class Value>
constexpr bool is_optional = false;
template <class Value>
constexpr bool is_optional<std::optional<Value>> = true;
template <class Item>
constexpr bool is_optional<c10::OptionalArrayRef<Item>> = true;

template <class Value>
constexpr bool is_list = std::is_same_v<Value, at::ITensorListRef>;
template <class Item>
constexpr bool is_list<c10::ArrayRef<Item>> = true;
template <class Item, size_t N>
constexpr bool is_list<std::array<Item, N>> = true;

// As `gate.cpp` adds the boxed form of the value.
template <class Value>
C10_NOINLINE void add(Call& call, const Value& value) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    call.add_tensor(value.unsafeGetTensorImpl());
  } else if constexpr (is_optional<Value>) {
    value.has_value() ? add(call, *value) : call.add(Argument::NONE);
  } else if constexpr (is_list<Value>) {
    call.add(Argument::LIST, value.size());
    for (const auto& item : value) add(call, item);
  } else if constexpr (std::is_same_v<Value, Indices>) {
    call.add(Argument::LIST, value.size());
    for (size_t place = 0; place < value.size(); place++) add(call, value.get(place));
  } else if constexpr (std::is_same_v<Value, at::Scalar>) {
    if (value.isSymbolic() || value.isComplex() || value.type() == at::kUInt64) call.add_unknown();
    else if (value.isFloatingPoint()) call.add_float(value.toDouble());
    else call.add(value.isBoolean() ? Argument::BOOLEAN : Argument::INTEGER, value.toLong());
  } else if constexpr (std::is_same_v<Value, c10::SymInt>) {
    auto number = value.maybe_as_int();
    number ? add(call, *number) : call.add_unknown();
  } else if constexpr (std::is_same_v<Value, int64_t>) {
    call.add(Argument::INTEGER, value);
  } else if constexpr (std::is_same_v<Value, bool>) {
    call.add(Argument::BOOLEAN, value);
  } else if constexpr (std::is_same_v<Value, double>) {
    call.add_float(value);
  } else if constexpr (std::is_same_v<Value, at::ScalarType>) {
    call.add(Argument::DTYPE, int64_t(value));
  } else if constexpr (std::is_same_v<Value, c10::string_view>) {
    call.add_text({value.data(), value.size()});
  } else if constexpr (std::is_same_v<Value, at::Generator>) {
    call.add_generator(value);
  } else {
    static_assert(!sizeof(Value), "shortcut.h does not know this type of argument");
  }
}

template <class Result, size_t... N>
Result as_tuple(Results& results, std::index_sequence<N...>) {
  return Result(at::Tensor(std::move(results.tensors[N]))...);
}

template <class Result, class... Values>
C10_NOINLINE Result pass(const Lane& lane, c10::DispatchKeySet keys, Values... values) {
  const c10::OperatorHandle& op = *lane.op;
  Passage passage(op, keys, lane.gate);
  if (passage.is_open()) {
    Call call = passage.begin();
    (add(call, values), ...);
    if (Results results; passage.serve(call, results)) {
      if constexpr (std::is_void_v<Result>) {
        return;
      } else if constexpr (std::is_same_v<Result, std::vector<at::Tensor>>) {
        auto& all = results.tensors;
        return Result(std::make_move_iterator(all.begin()), std::make_move_iterator(all.end()));
      } else if constexpr (std::is_same_v<Result, at::Tensor>) {
        return at::Tensor(std::move(results.tensors[0]));
      } else if constexpr (std::is_same_v<Result, at::Tensor&>) {
        using First = std::tuple_element_t<0, std::tuple<Values...>>;
        return std::get<std::is_same_v<First, Result> ? 0 : sizeof...(Values) - 1>(std::tie(values...));
      } else {
        return as_tuple<Result>(results, std::make_index_sequence<std::tuple_size_v<Result>>());
      }
    }
  }
  return passage.native().template call<Result, Values...>(op, keys, values...);
}

// Not inlined, so that overloads with the same parameters share its code.
template <class Result, class... Values>
[[gnu::hot]] C10_NOINLINE Result enter_lane(const Lane& lane, c10::DispatchKeySet keys,
                                            Values... values) {
  if (lane.skipped_below == 0) return pass<Result, Values...>(lane, keys, values...);
  Size size(lane.bound);
  (measure(size, values), ...);
  if (size.bytes() < lane.skipped_below && lane.devices & Routes::bit(size.device) &&
      keys.highestBackendKey() == lane.backend && !is_recording)
    return lane.native.load()->template call<Result, Values...>(*lane.op, keys, values...);
  return pass<Result, Values...>(lane, keys, values...);
}

template <class Op, class Schema = typename Op::schema>
struct Entrance;

template <class Op, class Result, class... Values>
struct Entrance<Op, Result(Values...)> {
  static inline Lane lane;

  static Result enter(c10::OperatorKernel*, c10::DispatchKeySet keys, Values... values) {
    return enter_lane<Result, Values...>(lane, keys, values...);
  }

  static Shortcut shortcut() {
    bool takes_symints = std::disjunction_v<c10::has_symint<Values>...>;
    return {Op::name, Op::overload_name, reinterpret_cast<void*>(&enter), takes_symints, &lane};
  }
};

template <class... Ops>
bool add_shortcuts() {
  shortcuts().insert(shortcuts().end(), {Entrance<Ops>::shortcut()...});
  return true;
}

}  // namespace opreg
