// Describe a call, find its route, and ask Python where there is none.

#include <ATen/Context.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <torch/version.h>

#include "route.h"

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // whose header takes seconds to compile
}

namespace opreg {

constexpr const char* SMALL = "native is faster at this size";
constexpr const char* GRADIENT = "a gradient may take any kernel that repeats";

[[gnu::hot]] void Call::add_tensor(c10::TensorImpl* tensor) {
  if (!tensor->dtype_initialized()) return add(Argument::NONE);
  if (is_number(*tensor)) return add_number(*tensor);
  arguments.push_back({Argument::TENSOR, 0, tensor});
  tensors.push_back(tensor);
  auto keys = tensor->key_set();
  bool is_host_scalar = tensor->is_cpu() && !tensor->dim() && tensors.size() > 1;
  auto plain = is_host_scalar ? plain_keys(c10::BackendComponent::CPUBit) : plain_;
  if (tensor->is_wrapped_number()) refusal = "a Python number has been put on the device";
  else if (keys.highestBackendKey() != plain.highestBackendKey())
    refusal = "the tensors are on different devices";
  else if ((keys | plain) != plain)
    refusal = "a tensor is named, lazily conjugated, negated or zero, or of a subclass";
  else if (!tensor->has_storage() || (tensor->numel() && !tensor->storage().data()))
    refusal = "a tensor has no memory";
}

void Call::add_number(const c10::TensorImpl& wrapped) {
  if (!takes_numbers_) refusal = "a Python number stands for a tensor";
  const void* data = wrapped.data();
  switch (type_of(wrapped)) {
    case c10::kDouble: return add_float(*static_cast<const double*>(data));
    case c10::kLong: return add(Argument::INTEGER, *static_cast<const int64_t*>(data));
    case c10::kBool: return add(Argument::BOOLEAN, *static_cast<const bool*>(data));
    default: return add_unknown();
  }
}

[[gnu::hot]] Size Call::size(Bound bound) const {
  Size size(bound);
  for (auto each = arguments.begin(); each != arguments.end(); each++) {
    if (each->kind == Argument::TENSOR) size.add(each->tensor());
    if (each->kind == Argument::INTEGER) size.add_dim(each->number);
    for (int64_t place = 0, length = each->kind == Argument::LIST ? each->number : 0;
         place < length; place++)
      if ((++each)->kind == Argument::TENSOR) size.add_item(each->tensor(), place);
  }
  return size;
}

// As `core/flags.py` has them.
static int64_t flags(bool all) {
  const auto& state = at::globalContext();
  int64_t bits = int64_t(c10::get_default_dtype_as_scalartype());
  auto add = [&](auto... each) { ((bits = bits << 1 | bool(each)), ...); };
  add(state.deterministicAlgorithms(), state.deterministicAlgorithmsWarnOnly());
  if (!all) return bits;
  add(state.userEnabledFlashSDP(), state.userEnabledMemEfficientSDP(), state.userEnabledCuDNNSDP(),
      state.userEnabledMathSDP(), state.userEnabledOverrideableSDP());
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 9
  auto precision = state.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  add(precision == at::Float32Precision::TF32);
  auto whole = at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
  add(state.allowBF16ReductionCuBLAS() == whole, state.allowFP16ReductionCuBLAS() == whole);
#elif TORCH_VERSION_MINOR == 9
  add(state.float32Precision("cuda", "matmul") == "tf32");
#else
  add(state.allowTF32CuBLAS());
#endif
  return bits;
}

[[gnu::hot]] void Call::describe(Key& key, Key& inputs) const {
  if (is_long()) key.reserve(6 * arguments.size());
  Key& integers = is_long() ? key : inputs;
  for (const Argument& each : arguments) {
    if (each.kind == Argument::TENSOR) {
      const c10::TensorImpl& tensor = each.tensor();
      auto sizes = tensor.sizes(), strides = tensor.strides();
      int64_t form =
          (reinterpret_cast<uintptr_t>(tensor.data()) & 15) | tensor.is_contiguous() << 4 |
          int64_t(type_of(tensor)) << 8 | int64_t(tensor.device_type()) << 16 |
          int64_t(uint16_t(tensor.device().index())) << 24 | int64_t(sizes.size()) << 40;
      key.push_back(form << 4 | each.kind);
      for (int64_t size : sizes) integers.push_back(size);
      for (int64_t stride : strides) integers.push_back(stride);
    } else if (each.kind == Argument::INTEGER || each.kind == Argument::FLOAT) {
      key.push_back(each.kind);
      (each.kind == Argument::FLOAT ? inputs : integers).push_back(each.number);
    } else {
      key.push_back(each.number << 4 | each.kind);
      if (each.kind == Argument::TEXT) key.append(each.text().begin(), each.text().end());
    }
  }
}

size_t Routes::Hash::operator()(const Key& key) const {
  uint64_t hash = 0;
  for (int64_t word : key) hash = (hash << 7 | hash >> 57) + word * 0x9E3779B97F4A7C15;
  return hash;
}

static Key joined(Key key, const Key& inputs) {
  key.append(inputs.begin(), inputs.end());
  return key;
}

// A checkpoint recomputes during the backward pass too, but with gradients on. They are off again
// in the `forward` of a Function, as are tangents, and wherever a module says so.
static bool is_gradient(Router& router) {
  const auto& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && state.get_fw_grad_mode() &&
         torch::autograd::get_current_graph_task_id() != -1 && !router.is_in_forward();
}

static void inspect(Router& router, const Call& call) {
  auto rounds = [](c10::TensorImpl* each) { return !c10::isIntegralType(type_of(*each), true); };
  if (std::any_of(call.tensors.begin(), call.tensors.end(), rounds) && router.is_in_forward())
    router.object(call);
}

[[gnu::hot]] bool Routes::serve(Router& router, const Call& call, const Bound* bound, Results& results) {
  if (watch == Watch::NOTHING) return route(router, call, bound, results);
  if (watch == Watch::FORWARD_FALLBACKS && is_gradient(router)) {
    if (is_recording) router.note(call, nullptr, GRADIENT);
    return false;
  }
  if (watch != Watch::CALLS && route(router, call, bound, results)) return true;
  inspect(router, call);
  return watch == Watch::CALLS && route(router, call, bound, results);
}

[[gnu::hot]] bool Routes::route(Router& router, const Call& call, const Bound* bound, Results& results) {
  auto go_native = [&](const std::string& reason) {
    if (is_recording) router.note(call, nullptr, reason);
    return false;
  };
  if (call.tensors.empty()) return is_recording && go_native("there are no tensors");
  if (call.refusal) return is_recording && go_native(call.refusal);
  int device = call.tensors[0]->device().index();
  if (!(devices & bit(device))) meet(router, call, device);
  double bytes = bound && floor_ > 0 ? call.size(*bound).bytes() : INFINITY;
  bool is_small = bytes < floor_;
  if (is_small && bytes < skipped_below) return is_recording && go_native(SMALL);
  if (is_small && ++watched_ >= WATCHED_CALLS) skipped_below = floor_.load();

  Key key{flags(reads_flags_)}, inputs;
  call.describe(key, inputs);
  size_t slot = (Hash()(key) ^ Hash()(inputs)) * 0x9E3779B97F4A7C15 >> (64 - RECENT_BITS);
  std::shared_ptr<const Fitted> fitted;
  if (std::lock_guard guard(lock); !recent_.empty()) fitted = recent_[slot];
  if (!fitted || is_verifying || !fitted->is_for(key, inputs)) {
    Router::Answer answer;
    fitted = fit(router, call, key, inputs, is_small, answer, results);
    if (!fitted && !is_small) return answer == Router::Answer::DONE;
    if (auto kept = fitted; kept && !kept->route->holds && !call.is_long()) {
      std::lock_guard guard(lock);
      recent_.resize(1 << RECENT_BITS);
      recent_[slot].swap(kept);
    }
  }
  if (is_small) return is_recording && go_native(SMALL);
  if (!fitted->is_native) {
    std::string refusal = has_refusals_ ? router.refusal(call) : "";
    if (refusal.empty()) refusal = fitted->route->run(call, fitted->numbers, results);
    if (!refusal.empty()) return go_native(refusal);
  }
  if (is_recording) router.note(call, fitted->route.get(), "");
  return !fitted->is_native;
}

// Null if Python has dealt with the call, as `answer` says.
C10_NOINLINE std::shared_ptr<const Fitted> Routes::fit(Router& router, const Call& call,
                                                       const Key& key, const Key& inputs, bool is_small,
                                                       Router::Answer& answer, Results& results) {
  int64_t registers[MAX_REGISTERS];
  bool may_trace = inputs.size() <= MAX_REGISTERS / 4 && !(call.is_long() && inputs.empty());
  if (may_trace) std::copy(inputs.begin(), inputs.end(), registers);
  auto route = find(key, inputs, registers, may_trace);
  if (!route || (route->holds && !route->holds()) || (is_verifying && !route->is_native)) {
    Lesson lesson;
    answer = router.ask(call, may_trace, is_small, lesson, results);
    if (answer != Router::Answer::LESSON) return nullptr;
    learn(key, inputs, lesson, registers);
    route = std::move(lesson.route);
  }
  auto fitted = std::make_shared<Fitted>();
  if (!call.is_long()) fitted->words = joined(key, inputs);
  fitted->is_native = route->is_native;
  fitted->numbers = route->numbers;
  for (auto [place, source] : route->from_registers) fitted->numbers[place] = registers[source];
  fitted->route = std::move(route);
  return fitted;
}

void Routes::meet(Router& router, const Call& call, int device) {
  Router::Floor floor = router.floor(call);
  std::lock_guard guard(lock);
  floor_ = devices ? std::min<double>(floor_, floor.bytes) : floor.bytes;
  skipped_below = std::min<double>(floor_, floor.watched_from);
  has_refusals_ = has_refusals_ || floor.has_refusals;
  devices |= bit(device);
}

std::shared_ptr<const Route> Routes::find(const Key& key, const Key& inputs, int64_t* registers,
                                          bool& may_trace) const {
  std::lock_guard guard(lock);
  std::shared_ptr<const Route> route;
  if (!exact_.empty()) {
    auto found = inputs.empty() ? exact_.find(key) : exact_.find(joined(key, inputs));
    if (found != exact_.end()) {
      may_trace = false;
      return found->second.find(registers);
    }
  }
  if (auto found = traced_.find(key); found != traced_.end()) {
    route = found->second.find(registers);
    // A planner that fixes a size has a trace for each, and these would be tried one by one.
    may_trace = may_trace && found->second.count < MAX_BRANCHES;
  }
  return route;
}

void Routes::learn(Key key, const Key& inputs, const Lesson& lesson, int64_t* registers) {
  Table dropped[2];  // routes are freed outside the lock, as that takes the GIL
  std::shared_ptr<const Route> replaced;
  std::lock_guard guard(lock);
  if (words_ > std::max(MAX_WORDS, LONGEST_KEYS * key.size())) {
    traced_.swap(dropped[0]);
    exact_.swap(dropped[1]);
    words_ = 0;
  }
  if (!lesson.is_traced) key = joined(std::move(key), inputs);
  words_ += 64 + key.size() + 2 * lesson.steps.size() + lesson.route->numbers.size();
  replaced = (lesson.is_traced ? traced_ : exact_)[key].add(lesson.steps, lesson.route, registers);
  for (const Step& step : lesson.steps)
    TORCH_INTERNAL_ASSERT(step.run(registers), "opreg: a trace fails on the call that it is of");
}

size_t Routes::size() const {
  std::lock_guard guard(lock);
  size_t count = 0;
  for (const Table* table : {&traced_, &exact_})
    for (const auto& [key, traces] : *table) count += traces.count;
  return count;
}

}  // namespace opreg
