// What the gate remembers of Python's answers.

#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "call.h"
#include "replay.h"

namespace opreg {

// Guards `gates`, each gate's `patch`, and all verdicts. Nothing that takes the GIL runs under it.
inline std::mutex lock;
inline std::atomic<bool> recording{false};  // so Python sees every call

// What one planner has decided on the calls of one overload. A null replay stands for native.
class Verdicts {
 public:
  using Verdict = std::shared_ptr<const Replay>;

  std::atomic<double> native_below{0};
  std::atomic<double> dense_below{0};  // the same for a call that `is_dense`
  std::atomic<bool> is_patient{false};

  // Counts a call that has no verdict. Planning takes as long as moving 1 GiB, so small calls go
  // native until those that are alike have moved that much, or have come often.
  bool should_wait(const Metadata& metadata, double bytes) {
    if (!is_patient || bytes >= ALWAYS_PLANNED_BYTES) return false;
    std::lock_guard guard(lock);
    if (waited_.size() > MAX_NOTES) waited_.clear();
    return (waited_[KeyHash()(metadata.with_numbers())] += std::max(bytes, PLAN_BYTES / MAX_WAITS)) <
           PLAN_BYTES;
  }

  std::optional<Verdict> find(const Metadata& metadata) const {
    std::lock_guard guard(lock);
    auto found = known_.find(metadata.key);
    if (found == known_.end() && !metadata.numbers.empty())
      found = known_.find(metadata.with_numbers());
    return found == known_.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const Key& key, Verdict verdict) {
    std::lock_guard guard(lock);
    if (words_ > MAX_WORDS) {
      known_.clear();
      words_ = 0;
    }
    if (known_.emplace(key, std::move(verdict)).second) words_ += key.capacity();
  }

  // A call that was too small for its class answers for those that are roughly like it, up to the
  // class's threshold. Else each new length of a prompt would be planned, only to be declined.
  void add_too_small(const Key& rough_key, double below_bytes) {
    std::lock_guard guard(lock);
    if (too_small_.size() > MAX_NOTES) too_small_.clear();
    too_small_[rough_key] = below_bytes;
  }

  // A call across a boundary between classes is then rounded as earlier calls decide.
  bool is_too_small(const Key& rough_key, double bytes) const {
    if (at::globalContext().deterministicAlgorithms()) return false;
    std::lock_guard guard(lock);
    auto found = too_small_.find(rough_key);
    return found != too_small_.end() && bytes < found->second;
  }

  size_t size() const {
    std::lock_guard guard(lock);
    return known_.size();
  }

 private:
  static constexpr size_t MAX_WORDS = 4096 * 48;
  static constexpr size_t MAX_NOTES = 1024;
  static constexpr double PLAN_BYTES = 1 << 30, MAX_WAITS = 128;
  static constexpr double ALWAYS_PLANNED_BYTES = 56 << 20;  // 20 µs on an H100

  std::unordered_map<Key, Verdict, KeyHash> known_;
  size_t words_ = 0;
  std::unordered_map<size_t, double> waited_;  // bytes, by the hash of a key
  std::unordered_map<Key, double, KeyHash> too_small_;
};

}  // namespace opreg
