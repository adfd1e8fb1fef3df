// A boxed kernel in front of each patched overload. It enters Python only for a call that is large
// enough for a kernel to win, and whose metadata it has no verdict on.

#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>

#include "call.h"
#include "verdicts.h"

namespace opreg {
struct TableReader;
}

// Reads the dispatch table as a friend of `OperatorHandle`. The public way is missing before torch
// 2.9, and keeps a token for good each time that it is used, which is at each entry to a scope.
template <>
class c10::TypedOperatorHandle<opreg::TableReader> {
 public:
  static KernelFunction kernel_at(const OperatorHandle& op, DispatchKey key) {
    return op.operatorDef_->op.lookup(DispatchKeySet(key));
  }
};

namespace opreg {

inline thread_local bool is_inside = false;  // opreg's own calls to PyTorch go native

// While opreg works, its calls to PyTorch reach the native kernels, past autograd and any mode.
class Inside {
 public:
  Inside() { State::set_disabled_state(at::impl::ALL_DISABLED); }
  ~Inside() {
    State::set_disabled_state(torch_function_);
    is_inside = was_inside_;
  }

 private:
  using State = at::impl::PythonTorchFunctionTLS;

  bool was_inside_ = std::exchange(is_inside, true);
  at::impl::TorchFunctionDisabledState torch_function_ = State::get_disabled_state();
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// All that it takes to hand a small call back, in one cache line and with no lock. Between two
// calls of an op a model evicts everything, so it is cache misses that a small call pays for.
struct alignas(32) FastLane {
  std::atomic<double> native_below{0};
  std::atomic<const c10::KernelFunction*> native{nullptr};
  const c10::OperatorHandle* op = nullptr;
  c10::BackendComponent backend{};
  Reach reach{};
};

// One for each overload and dispatch key. Never freed, as other threads may be on their way in.
class Gate {
 public:
  struct Patch {
    const c10::KernelFunction& native;
    std::shared_ptr<Verdicts> verdicts;  // null once closed
  };

  // `entrance` leads to `enter`, and must be a plain function. The dispatcher changes its table
  // without a lock, so another thread may pair one kernel's function with another's functor.
  Gate(c10::OperatorHandle op, c10::DispatchKey key, bool takes_numbers, Reach reach,
       const c10::KernelFunction& entrance, FastLane* lane)
      : op_(op), key_(key), signature_(op.schema(), key, takes_numbers, reach), entrance_(entrance) {
    std::lock_guard guard(lock);
    gates[op_].push_back(this);
    if (lane && !lane->op) {  // the overload's first gate gets it: programs use one kind of device
      lane_ = lane;
      lane->op = &op_;
      lane->backend = c10::toBackendComponent(key);
      lane->reach = reach;
    }
  }

  // Register with the dispatcher, or only change the handler and verdicts if that is done.
  void open(py::object handler, std::shared_ptr<Verdicts> verdicts) {
    using Table = c10::TypedOperatorHandle<TableReader>;
    point_at(registration_ ? patch_->native : keep(Table::kernel_at(op_, key_)),
             std::move(verdicts));
    handler_ = std::move(handler);
    if (registration_) return;
    registration_.emplace(c10::Dispatcher::singleton().registerImpl(
        op_.operator_name(), key_, entrance_, std::nullopt, nullptr, "registered by opreg"));
  }

  void close() {
    if (!registration_) return;
    registration_.reset();
    point_at(patch_->native, nullptr);
    handler_ = py::none();
  }

  static std::pair<Gate*, std::shared_ptr<const Patch>> find(const c10::OperatorHandle& op,
                                                             c10::DispatchKeySet keys) {
    std::lock_guard guard(lock);
    Gate* found = nullptr;
    for (Gate* gate : gates.at(op))
      if (gate->patch_ && (!found || gate->key_ == keys.highestPriorityTypeId())) found = gate;
    return {found, found->patch_};
  }

  static void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
    auto [gate, patch] = find(op, keys);
    if (!patch->verdicts || is_inside || !gate->serve(*patch, *stack))
      patch->native.callBoxed(op, keys, stack);
  }

  const Signature& signature() const { return signature_; }

 private:
  static inline auto& gates = *new std::unordered_map<c10::OperatorHandle, std::vector<Gate*>>;

  c10::OperatorHandle op_;
  c10::DispatchKey key_;
  Signature signature_;
  c10::KernelFunction entrance_;
  std::shared_ptr<const Patch> patch_;
  FastLane* lane_ = nullptr;
  std::list<c10::KernelFunction> natives_;
  py::object handler_;
  std::optional<c10::RegistrationHandleRAII> registration_;

  // Other threads may go on using a native kernel, so each distinct one is kept for good.
  const c10::KernelFunction& keep(const c10::KernelFunction& native) {
    for (const auto& kept : natives_)
      if (!std::memcmp(&kept, &native, sizeof native)) return kept;
    return natives_.emplace_back(native);
  }

  void update_lane() {
    if (!lane_) return;
    lane_->native = &patch_->native;
    lane_->native_below = patch_->verdicts ? patch_->verdicts->native_below.load() : 0;
  }

  void point_at(const c10::KernelFunction& native, std::shared_ptr<Verdicts> verdicts) {
    auto patch = std::make_shared<const Patch>(Patch{native, std::move(verdicts)});
    std::lock_guard guard(lock);
    patch_.swap(patch);
    update_lane();
  }

  // False leaves the stack as it was, for the native kernel.
  bool serve(const Patch& patch, torch::jit::Stack& stack) {
    Call call(signature_, stack);
    bool is_recorded = recording;
    double bytes = call.bytes();
    if (!call.refusal && bytes < patch.verdicts->native_below)
      call.refusal = "native is expected to be faster at this size";
    Metadata metadata;
    if (!call.refusal) call.describe(metadata);
    auto verdict = call.refusal ? std::nullopt : patch.verdicts->find(metadata);
    if (!call.refusal && !verdict && !is_recorded) {
      if (patch.verdicts->should_wait(metadata, bytes)) return false;
      if ((bytes < patch.verdicts->dense_below && call.is_dense()) ||
          patch.verdicts->is_too_small(call.rough_key(), bytes)) {
        patch.verdicts->add(metadata.key, nullptr);
        return false;
      }
    }
    if (call.refusal && !is_recorded) return false;
    if (!verdict || is_recorded) {
      if (!Py_IsInitialized()) return false;
      py::gil_scoped_acquire gil;
      if (patch_.get() != &patch) return false;  // the scope changed while this thread waited
      py::object answer = ask(call);
      update_lane();  // the first answer brings the threshold
      if (answer.is_none()) return false;
      bool is_by_size = PyFloat_Check(answer.ptr());
      if (is_by_size) patch.verdicts->add_too_small(call.rough_key(), bytes * answer.cast<double>());
      if (is_by_size || answer.ptr() == Py_False) verdict.emplace(nullptr);
      else if (py::isinstance<Replay>(answer)) verdict = answer.cast<std::shared_ptr<Replay>>();
      else return give(answer, stack);
      patch.verdicts->add(is_by_size ? metadata.key : metadata.with_numbers(), *verdict);
    }
    return *verdict && (*verdict)->run(call.tensors, signature_.parameters.size(), stack);
  }

  py::object ask(const Call& call) const {
    Inside inside;
    py::object handler = handler_;  // which the scope may drop meanwhile
    auto [args, kwargs] = call.to_python();
    return handler(py::tuple(args), kwargs, call.refusal);
  }

  bool give(const py::object& answer, torch::jit::Stack& stack) const {
    py::tuple results =
        PyTuple_Check(answer.ptr()) ? py::tuple(answer) : py::tuple(py::make_tuple(answer));
    torch::jit::drop(stack, signature_.parameters.size());
    for (py::handle result : results)
      stack.emplace_back(result.is_none() ? at::Tensor() : result.cast<at::Tensor>());
    return true;
  }
};

}  // namespace opreg
