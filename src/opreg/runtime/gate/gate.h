// The kernel in front of each patched overload. It hands small calls to the native kernel, carries
// out the routes that it knows, and asks Python for the rest.

#pragma once

#include <string>

#include "route.h"

namespace c10 {
class KernelFunction;
class OperatorHandle;
}  // namespace c10

namespace opreg {

class Gate;

// All that it takes to hand a small call back, in one cache line and with no lock. Between two
// calls of an op a model evicts everything, so it is cache misses that a small call pays for.
struct alignas(64) Lane {
  std::atomic<double> skipped_below{0};
  std::atomic<uint64_t> devices{0};
  std::atomic<const c10::KernelFunction*> native{nullptr};
  const c10::OperatorHandle* op = nullptr;
  Gate* gate = nullptr;
  c10::BackendComponent backend{};
  std::atomic<Bound> bound{};
};

// A way into an overload's gate that does not box the arguments: see `shortcut.h`.
struct Shortcut {
  const char *name, *overload;
  void* function;
  bool takes_symints;
  Lane* lane;
};

inline std::vector<Shortcut>& shortcuts() {
  static auto& all = *new std::vector<Shortcut>;
  return all;
}

// What a gate does for the time being.
struct Routing {
  std::shared_ptr<Routes> routes;  // null once closed
  std::shared_ptr<Router> router;
  bool takes_numbers;  // in the place of tensors
  Bound bound;
};

struct Patch : Routing {
  const c10::KernelFunction& native;
};

// One call on its way through a gate.
class Passage {
 public:
  // `likely` spares looking the gate up.
  Passage(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Gate* likely = nullptr);

  const c10::KernelFunction& native() const { return patch_->native; }
  bool is_open() const { return patch_->routes && !is_inside; }
  Call begin() const;
  bool serve(const Call& call, Results& results) const;

  Gate* gate;

 private:
  std::shared_ptr<const Patch> patch_;
};

// One for each overload and dispatch key. Never freed, as other threads may be on their way in.
Gate* make_gate(const std::string& name, const std::string& overload, const std::string& key);
// Register with the dispatcher, or only change the routing if that is done.
void open(Gate& gate, Routing routing);
void close(Gate& gate);

}  // namespace opreg
