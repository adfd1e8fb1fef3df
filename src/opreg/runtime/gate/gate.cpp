// Gates in PyTorch's dispatcher. This file and `shortcut.h` hold all use of its private parts.

#include "gate.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <list>

namespace opreg {
struct Friend;
static void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);
}  // namespace opreg

// Reads the dispatch table as a friend of `OperatorHandle`. The public way is missing before torch
// 2.9, and keeps a token for good each time that it is used, which is at each entry to a scope.
template <>
class c10::TypedOperatorHandle<opreg::Friend> {
 public:
  static KernelFunction kernel_at(const OperatorHandle& op, DispatchKey key) {
    return op.operatorDef_->op.lookup(DispatchKeySet(key));
  }
};

// Pairs the one boxed entrance with a shortcut, which the public way would compile a boxed one for.
// Neither has a functor: the dispatcher changes its table without a lock, so another thread may
// pair one kernel's function with another's functor.
template <>
c10::KernelFunction c10::KernelFunction::makeFromUnboxedRuntimeFunction<false, const opreg::Shortcut>(
    const opreg::Shortcut* shortcut) {
  void* function = shortcut ? shortcut->function : nullptr;
  bool takes_symints = shortcut && shortcut->takes_symints;
  return KernelFunction(BoxedKernel::makeFromFunction<&opreg::enter>(),
                        takes_symints ? nullptr : function, takes_symints ? function : nullptr);
}

namespace opreg {

class Gate {
 public:
  c10::OperatorHandle op;
  c10::DispatchKey key;
  const Shortcut* shortcut = nullptr;
  Lane* lane = nullptr;
  std::vector<Argument::Kind> integer_kinds;  // dtypes and their like are boxed as integers
  std::shared_ptr<const Patch> patch;
  std::list<c10::KernelFunction> natives;
  std::optional<c10::RegistrationHandleRAII> registration;

  // Other threads may go on using a native kernel, so each distinct one is kept for good.
  const c10::KernelFunction& keep(const c10::KernelFunction& native) {
    for (const auto& kept : natives)
      if (!std::memcmp(&kept, &native, sizeof native)) return kept;
    return natives.emplace_back(native);
  }

  void point_at(Patch next) {
    auto other = std::make_shared<const Patch>(std::move(next));
    std::lock_guard guard(lock);
    patch.swap(other);
    update_lane();
  }

  void update_lane() {
    if (!lane) return;
    constexpr auto order = std::memory_order_release;
    lane->bound.store(patch->bound, order);
    lane->native.store(&patch->native, order);
    bool may_skip = patch->routes && patch->routes->watch == Watch::NOTHING;
    lane->skipped_below.store(may_skip ? patch->routes->skipped_below.load() : 0, order);
    lane->devices.store(patch->routes ? patch->routes->devices.load() : 0, order);
  }
};

namespace {

auto& gates = *new std::unordered_map<c10::OperatorHandle, std::vector<Gate*>>;

// Overriding a kernel warns, and here that is the whole purpose.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

Argument::Kind integer_kind(c10::TypePtr type) {
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  switch (type->kind()) {
    case c10::TypeKind::ScalarTypeType: return Argument::DTYPE;
    case c10::TypeKind::LayoutType: return Argument::LAYOUT;
    case c10::TypeKind::MemoryFormatType: return Argument::MEMORY_FORMAT;
    default: return Argument::INTEGER;
  }
}

void add(Call& call, const c10::IValue& value, Argument::Kind integer_kind) {
  if (value.isTensor()) return call.add_tensor(value.toTensor().unsafeGetTensorImpl());
  if (value.isNone()) return call.add(Argument::NONE);
  if (value.isInt()) return call.add(integer_kind, value.toInt());
  if (value.isBool()) return call.add(Argument::BOOLEAN, value.toBool());
  if (value.isDouble()) return call.add_float(value.toDouble());
  if (value.isString()) return call.add_text(value.toStringRef());
  if (value.isGenerator()) return call.add_generator(value.toGenerator());
  if (value.isDevice()) {
    c10::Device device = value.toDevice();
    return call.add(Argument::DEVICE, int64_t(device.type()) << 16 | uint16_t(device.index()));
  }
  if (!value.isList()) return call.add_unknown();
  call.add(Argument::LIST, value.toListRef().size());
  for (const auto& item : value.toListRef()) add(call, item, integer_kind);
}

// In the schema's order. A list takes all the tensors that are left.
void push(const c10::FunctionSchema& schema, Results& results, c10::Stack& stack) {
  auto tensor = results.tensors.begin();
  auto integer = results.integers.begin();
  for (const auto& result : schema.returns()) {
    c10::TypeKind kind = result.type()->kind();
    if (kind == c10::TypeKind::TensorType) stack.emplace_back(std::move(*tensor++));
    else if (kind != c10::TypeKind::ListType) stack.emplace_back(*integer++);
    else stack.emplace_back(std::vector<at::Tensor>(tensor, results.tensors.end()));
  }
}

}  // namespace

static void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  Passage passage(op, keys);
  if (passage.is_open()) {
    const auto& kinds = passage.gate->integer_kinds;
    auto values = torch::jit::last(*stack, kinds.size());
    Call call = passage.begin();
    for (size_t n = 0; n < kinds.size(); n++) add(call, values[n], kinds[n]);
    if (Results results; passage.serve(call, results)) {
      if (results.written) results.tensors[0] = handle_of(results.written);
      torch::jit::drop(*stack, kinds.size());
      return push(op.schema(), results, *stack);
    }
  }
  passage.native().callBoxed(op, keys, stack);
}

[[gnu::hot]] Passage::Passage(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Gate* likely)
    : gate(likely && likely->key == keys.highestPriorityTypeId() ? likely : nullptr) {
  std::lock_guard guard(lock);
  if (!gate)
    for (Gate* each : gates.at(op))
      if (each->patch && (!gate || each->key == keys.highestPriorityTypeId())) gate = each;
  patch_ = gate->patch;
  gate->update_lane();  // with what earlier calls have brought
}

Call Passage::begin() const { return Call(c10::toBackendComponent(gate->key), patch_->takes_numbers); }

bool Passage::serve(const Call& call, Results& results) const {
  return patch_->routes->serve(*patch_->router, call, &patch_->bound, results);
}

Gate* make_gate(const std::string& name, const std::string& overload, const std::string& key) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  auto* gate = new Gate{op, c10::parseDispatchKey(key)};
  for (const auto& argument : op.schema().arguments())
    gate->integer_kinds.push_back(integer_kind(argument.real_type()));
  for (const Shortcut& each : shortcuts())
    if (name == each.name && overload == each.overload) gate->shortcut = &each;
  std::lock_guard guard(lock);
  gates[op].push_back(gate);
  // The overload's first gate gets the lane: programs use one kind of device.
  if (gate->shortcut && !gate->shortcut->lane->op) {
    gate->lane = gate->shortcut->lane;
    gate->lane->op = &gate->op;
    gate->lane->gate = gate;
    gate->lane->backend = c10::toBackendComponent(gate->key);
  }
  return gate;
}

void open(Gate& gate, Routing routing) {
  const auto& native = gate.registration
                           ? gate.patch->native
                           : gate.keep(c10::TypedOperatorHandle<Friend>::kernel_at(gate.op, gate.key));
  gate.point_at({std::move(routing), native});
  if (gate.registration) return;
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto entrance = c10::KernelFunction::makeFromUnboxedRuntimeFunction<false>(gate.shortcut);
  gate.registration.emplace(c10::Dispatcher::singleton().registerImpl(
      gate.op.operator_name(), gate.key, entrance, std::nullopt, nullptr, "registered by opreg"));
}

void close(Gate& gate) {
  if (!gate.registration) return;
  gate.registration.reset();
  gate.point_at({{}, gate.patch->native});
}

}  // namespace opreg
