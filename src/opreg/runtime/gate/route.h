// What the gate remembers of Python's decisions, and how it carries one out.

#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/TensorBase.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "trace.h"

namespace opreg {

// Guards the gates' patches and all routes. Nothing that takes the GIL runs under it.
inline std::mutex lock;
inline std::atomic<bool> is_recording{false};  // so Python hears of every call
inline std::atomic<bool> is_verifying{false};  // so Python runs every kernel
inline thread_local bool is_inside = false;    // opreg's own calls to PyTorch go native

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

inline at::TensorBase handle_of(c10::TensorImpl* tensor) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::TensorBase(Pointer::reclaim_copy(tensor));
}

struct Results {
  c10::SmallVector<at::TensorBase, 3> tensors;
  c10::SmallVector<int64_t, 2> integers;
  // The call's own tensor that stands first, if any. A handle on it would take the GIL.
  c10::TensorImpl* written = nullptr;
};

// As `core/cuda.py` packs it. The driver's functions are addresses, so no CUDA header is needed.
struct CudaKernel {
  int (*get_context)(void**);
  int (*set_context)(void*);
  int (*launch)(const void* config, void* function, void** parameters, void** extra);
  int (*get_capture)(void* stream, int* status);
  int (*get_stream)(int32_t device, void** stream);
  void *context, *function;
  uint64_t threads, shared_bytes, parameters, starts_early;
  uint64_t scratch_bytes;  // for each program, as TMA descriptors need
  int (*copy)(void* to, const void* from, size_t bytes, void* stream);  // may be null
};

// A decision. For a kernel it is `Prepared.run` in C++, with sizes that come from a trace.
struct Route {
  using Numbers = c10::ArrayRef<int64_t>;
  static constexpr int64_t NOTHING = -1;

  struct Allocation {
    size_t rank;
    c10::ScalarType dtype;
    bool is_on_host;
  };
  struct Launch {
    std::optional<CudaKernel> kernel;
    std::function<std::string(Numbers grid, Numbers values)> otherwise;  // gives a refusal, or ""
    // Places among the values, each with one of the call's tensors, the allocated ones or the table.
    std::vector<std::pair<size_t, int64_t>> pointers;
    size_t values;
  };

  std::shared_ptr<void> decision;  // for `record()`
  std::function<bool()> holds;     // of one that waits for a compile

  // The sizes and strides of each allocation, then the grid and values of each launch...
  std::vector<int64_t> numbers;
  std::vector<std::pair<size_t, size_t>> from_registers;  // ...except at these places

  bool is_native = true;
  c10::Allocator* allocator = nullptr;  // null where only the dispatcher can make a tensor
  std::vector<Allocation> allocations;
  std::vector<Launch> launches;
  std::vector<int64_t> results;
  size_t integers = 0;  // results that end `numbers`
  int64_t written = NOTHING;
  bool resizes = false;      // the written tensor arrives empty, and takes the first allocation
  bool elementwise = false;  // an input may be the very tensor that is written
  size_t updates = 0;        // the call's first tensors, which are all written
  bool counts_versions = false;
  mutable std::atomic<uint64_t> apart{0};  // a hash of addresses at which those overlap nothing

  std::vector<int64_t> table;  // the tensors whose addresses it starts with
  std::string tail;
  std::function<at::TensorBase(std::string_view bytes)> upload;  // undefined if it cannot

  int64_t seed = NOTHING;  // the tensor that `draw` fills. That gives a refusal, or ""
  std::function<std::string(const Call& call, const at::TensorBase& seed)> draw;

  // Why this one call must go native after all, or "".
  std::string run(const Call& call, Numbers filled, Results& results) const;
};

// A route as it applies to calls with exactly one key and one set of inputs.
struct Fitted {
  std::shared_ptr<const Route> route;
  bool is_native;  // as the route says, which then need not be read
  std::vector<int64_t> numbers;
  Key words;  // the key, and then the inputs

  bool is_for(const Key& key, const Key& inputs) const {
    return words.size() == key.size() + inputs.size() &&
           std::equal(key.begin(), key.end(), words.begin()) &&
           std::equal(inputs.begin(), inputs.end(), words.begin() + key.size());
  }
};

struct Lesson {
  std::shared_ptr<const Route> route;
  std::vector<Step> steps;
  bool is_traced;  // if not, it holds for exactly this call's sizes and numbers
};

// The Python side of one overload, or of one of opreg's own functions.
struct Router {
  enum class Answer { NATIVE, DONE, LESSON };
  struct Floor {
    double bytes;         // under which every shape class goes native
    double watched_from;  // calls from this size up show which kernels to compile ahead
    bool has_refusals;
  };

  virtual ~Router() = default;
  virtual Floor floor(const Call& call) = 0;
  virtual Answer ask(const Call& call, bool may_trace, bool is_small, Lesson&, Results&) = 0;
  virtual std::string refusal(const Call& call) = 0;
  virtual void note(const Call& call, const Route* route, const std::string& reason) = 0;
  virtual bool is_in_forward() = 0;            // of a module, on this thread
  virtual void object(const Call& call) = 0;  // throws, unless the call is harmless after all
};

// As `invariance.Watch` has it.
enum class Watch { NOTHING, FALLBACKS, FORWARD_FALLBACKS, CALLS };

class Routes {
 public:
  Routes(bool reads_flags, int watch) : watch(Watch(watch)), reads_flags_(reads_flags) {}

  const Watch watch;

  // Calls on these devices that are smaller than this go native with no more ado.
  std::atomic<uint64_t> devices{0};
  std::atomic<double> skipped_below{0};

  static uint64_t bit(int device) { return uint64_t(1) << (device & 63); }

  // False leaves the call to the native kernel. `bound` is null for opreg's own functions.
  bool serve(Router& router, const Call& call, const Bound* bound, Results& results);

  size_t size() const;

 private:
  struct Hash {
    size_t operator()(const Key& key) const;
  };
  using Table = std::unordered_map<Key, Traces, Hash>;

  static constexpr size_t MAX_WORDS = 1 << 18, MAX_BRANCHES = 128;
  static constexpr size_t LONGEST_KEYS = 16;  // that fit at any length, as an optimizer's groups must
  static constexpr int WATCHED_CALLS = 256, RECENT_BITS = 7;

  std::atomic<double> floor_{0};
  std::atomic<int> watched_{0};
  std::atomic<bool> has_refusals_{false};
  bool reads_flags_;
  // By a hash of their words. A model's layers repeat their shapes, and with cold caches a trace
  // takes a microsecond.
  std::vector<std::shared_ptr<const Fitted>> recent_;
  Table traced_, exact_;
  size_t words_ = 0;

  bool route(Router& router, const Call& call, const Bound* bound, Results& results);
  void meet(Router& router, const Call& call, int device);
  std::shared_ptr<const Fitted> fit(Router& router, const Call& call, const Key& key,
                                    const Key& inputs, bool is_small, Router::Answer& answer,
                                    Results& results);
  std::shared_ptr<const Route> find(const Key& key, const Key& inputs, int64_t* registers,
                                    bool& may_trace) const;
  void learn(Key key, const Key& inputs, const Lesson& lesson, int64_t* registers);
};

}  // namespace opreg
