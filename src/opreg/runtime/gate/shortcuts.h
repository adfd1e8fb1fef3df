// Unboxed entrances for the overloads that programs call often. Boxing a call costs up to 1 µs, and
// takes the GIL for a tensor that only Python refers to, so native calls are handed back before
// that.

#pragma once

#include <ATen/Operators.h>

#include "gate.h"

namespace opreg {

template <class Argument>
C10_ALWAYS_INLINE void measure(Size& size, const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    size.add(argument);
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    if (argument) size.add(*argument);
  } else if constexpr (std::is_same_v<Argument, at::ITensorListRef>) {
    for (const at::Tensor& tensor : argument) size.add(tensor);
  } else if constexpr (std::is_same_v<Argument, c10::List<std::optional<at::Tensor>>>) {
    for (size_t i = 0; i < argument.size(); i++) {
      std::optional<at::Tensor> index = argument.get(i);
      if (!index || !index->defined()) continue;
      size.add(*index);
      size.add_dim(i);
    }
  } else if constexpr (std::is_same_v<Argument, int64_t>) {
    size.add_dim(argument);
  }
}

template <class Argument>
void describe(Metadata& metadata, const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    metadata.add(argument);
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    argument ? metadata.add(*argument) : metadata.add(c10::IValue());
  } else if constexpr (std::is_same_v<Argument, at::ITensorListRef>) {
    metadata.add_list_of(argument.size());
    for (const at::Tensor& tensor : argument) metadata.add(tensor);
  } else if constexpr (std::is_same_v<Argument, at::Scalar> ||
                       std::is_same_v<Argument, std::optional<at::Scalar>>) {
    metadata.add_operand(c10::IValue(argument));
  } else {
    metadata.add(c10::IValue(argument));
  }
}

template <class... Arguments>
bool is_known_as_native(const Gate& gate, Verdicts& verdicts, const Arguments&... arguments) {
  Size size(gate.signature().reach);
  (measure(size, arguments), ...);
  double bytes = size.bytes();
  if (bytes < verdicts.native_below) return true;
  Metadata metadata;
  (describe(metadata, arguments), ...);
  auto verdict = verdicts.find(metadata);
  return verdict ? !*verdict : verdicts.should_wait(metadata, bytes);
}

template <class Result, class... Arguments>
C10_NOINLINE Result enter_past_lane(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                    Arguments... arguments) {
  auto [gate, patch] = Gate::find(op, keys);
  if (!patch->verdicts || (!recording && is_known_as_native(*gate, *patch->verdicts, arguments...)))
    return patch->native.template call<Result, Arguments...>(op, keys, arguments...);
  auto boxed = c10::BoxedKernel::makeFromFunction<&Gate::enter>();
  return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(boxed, op, keys, arguments...);
}

// Not inlined, so that overloads with the same parameters share its code.
template <class Result, class... Arguments>
[[gnu::hot]] C10_NOINLINE Result enter_lane(const FastLane& lane, c10::DispatchKeySet keys,
                                            Arguments... arguments) {
  Size size(lane.reach);
  (measure(size, arguments), ...);
  if (size.bytes() < lane.native_below && keys.highestBackendKey() == lane.backend && !recording)
    return lane.native.load()->template call<Result, Arguments...>(*lane.op, keys, arguments...);
  return enter_past_lane<Result, Arguments...>(*lane.op, keys, arguments...);
}

using Entrance = std::pair<c10::KernelFunction, FastLane*>;

template <class Op, class Schema = typename Op::schema>
struct Shortcut;

template <class Op, class Result, class... Arguments>
struct Shortcut<Op, Result(Arguments...)> {
  static inline FastLane lane;

  static Result enter(c10::DispatchKeySet keys, Arguments... arguments) {
    return enter_lane<Result, Arguments...>(lane, keys, arguments...);
  }

  static Entrance entrance() {
    return {c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(enter)), &lane};
  }
};

template <class... Ops>
Entrance entrance_among(const c10::OperatorName& op) {
  static constexpr std::tuple<const char*, const char*, Entrance (*)()> shortcuts[] = {
      {Ops::name, Ops::overload_name, &Shortcut<Ops>::entrance}...};
  for (auto [name, overload, entrance] : shortcuts)
    if (op.name == name && op.overload_name == overload) return entrance();
  return {c10::KernelFunction::makeFromBoxedFunction<&Gate::enter>(), nullptr};
}

inline Entrance entrance_of(const c10::OperatorName& op) {
  namespace ops = at::_ops;
  return entrance_among<
#if __has_include(<ATen/ops/_fused_rms_norm_backward_ops.h>)
      ops::_fused_rms_norm, ops::_fused_rms_norm_backward,
#endif
      ops::cat, ops::gather, ops::embedding_dense_backward, ops::index_Tensor, ops::index_add,
      ops::index_add_, ops::index_copy, ops::index_copy_, ops::_index_put_impl_, ops::index_select,
      ops::scatter_src, ops::scatter__src, ops::scatter_value, ops::scatter__value,
      ops::scatter_add, ops::scatter_add_, ops::relu, ops::relu_, ops::threshold_backward,
      ops::sigmoid_backward, ops::tanh_backward, ops::silu, ops::silu_, ops::silu_backward,
      ops::gelu, ops::gelu_backward, ops::add_Tensor, ops::add__Tensor, ops::sub_Tensor,
      ops::sub__Tensor, ops::mul_Tensor, ops::mul__Tensor, ops::div_Tensor, ops::div__Tensor,
      ops::div_Tensor_mode, ops::div__Tensor_mode, ops::floor_divide, ops::remainder_Tensor,
      ops::maximum, ops::minimum, ops::addcmul, ops::addcmul_, ops::addcdiv, ops::addcdiv_,
      ops::lerp_Scalar, ops::lerp__Scalar, ops::lerp_Tensor, ops::lerp__Tensor,
      ops::pow_Tensor_Scalar, ops::pow_Tensor_Tensor, ops::clamp, ops::clamp_, ops::clamp_Tensor,
      ops::clamp__Tensor, ops::clamp_min, ops::clamp_min_Tensor, ops::clamp_max,
      ops::clamp_max_Tensor, ops::eq_Tensor, ops::eq_Scalar, ops::ne_Tensor, ops::ne_Scalar,
      ops::lt_Tensor, ops::lt_Scalar, ops::le_Tensor, ops::le_Scalar, ops::gt_Tensor,
      ops::gt_Scalar, ops::ge_Tensor, ops::ge_Scalar, ops::logical_and_out, ops::logical_or_out,
      ops::logical_not_out, ops::bitwise_and_Tensor, ops::bitwise_or_Tensor, ops::bitwise_not,
      ops::copy_, ops::fill__Scalar, ops::where_self, ops::masked_fill_Scalar,
      ops::masked_fill__Scalar, ops::masked_fill_Tensor, ops::masked_fill__Tensor, ops::neg,
      ops::abs_out, ops::floor, ops::round, ops::reciprocal, ops::sqrt, ops::sqrt_, ops::rsqrt,
      ops::sigmoid, ops::exp, ops::log, ops::sin, ops::cos, ops::tanh, ops::cumsum,
      ops::native_layer_norm, ops::native_layer_norm_backward, ops::amax, ops::amin, ops::argmax,
      ops::argmin, ops::mean_dim, ops::sum_dim_IntList, ops::_softmax, ops::_log_softmax,
      ops::_log_softmax_backward_data, ops::_softmax_backward_data, ops::topk>(op);
}

}  // namespace opreg
