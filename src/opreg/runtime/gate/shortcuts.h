// Unboxed entrances for the ops that models call most. Boxing a call costs 0.2 to 0.4 µs, and takes
// the GIL for a tensor that only Python refers to, so a small call is handed back before that.

#pragma once

#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/silu_ops.h>

#include "gate.h"

namespace opreg {

template <class Argument>
void measure(Size& size, const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    size.add(argument);
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    if (argument) size.add(*argument);
  } else if constexpr (std::is_same_v<Argument, at::ITensorListRef>) {
    for (const at::Tensor& tensor : argument) size.add(tensor);
  } else if constexpr (std::is_same_v<Argument, c10::List<std::optional<at::Tensor>>>) {
    for (size_t i = 0; i < argument.size(); i++) measure(size, argument.get(i));
  }
}

template <class Op, class Schema = typename Op::schema>
struct Shortcut;

template <class Op, class Result, class... Arguments>
struct Shortcut<Op, Result(Arguments...)> {
  static Result enter(c10::DispatchKeySet keys, Arguments... arguments) {
    static const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    static const auto& boxed =
        *new c10::BoxedKernel(c10::BoxedKernel::makeFromFunction<&Gate::enter>());
    auto [gate, patch] = Gate::find(op, keys);
    if (patch->verdicts) {
      Size size(gate->signature());
      (measure(size, arguments), ...);
      if (recording || size.bytes() >= patch->verdicts->native_below)
        return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(boxed, op, keys,
                                                                         arguments...);
    }
    return patch->native.template call<Result, Arguments...>(op, keys, arguments...);
  }
};

template <class... Ops>
c10::KernelFunction entrance_among(const c10::OperatorName& name) {
  auto entrance = c10::KernelFunction::makeFromBoxedFunction<&Gate::enter>();
  auto consider = [&](auto op) {
    using Op = decltype(op);
    if (name.name == Op::name && name.overload_name == Op::overload_name)
      entrance = c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(Shortcut<Op>::enter));
  };
  (consider(Ops()), ...);
  return entrance;
}

inline c10::KernelFunction entrance_of(const c10::OperatorName& name) {
  namespace ops = at::_ops;
  return entrance_among<ops::add_Tensor, ops::add__Tensor, ops::sub_Tensor, ops::mul_Tensor,
                        ops::mul__Tensor, ops::div_Tensor, ops::div__Tensor, ops::pow_Tensor_Scalar,
                        ops::neg, ops::rsqrt, ops::silu, ops::gelu, ops::sigmoid, ops::copy_,
                        ops::fill__Scalar, ops::masked_fill__Scalar, ops::where_self, ops::cat,
                        ops::gather, ops::index_Tensor, ops::index_select, ops::sum_dim_IntList,
                        ops::mean_dim, ops::argmax, ops::cumsum, ops::topk, ops::_softmax,
                        ops::native_layer_norm>(name);
}

}  // namespace opreg
