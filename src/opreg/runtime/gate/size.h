// A quick bound on the bytes that a call moves.

#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cmath>

namespace opreg {

// In `x * 2.5`, PyTorch passes the number as a CPU tensor that type promotion treats specially.
// In `2 ** x` it makes such a tensor on the device, which the host cannot read.
inline bool is_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() && tensor.is_cpu();
}

// How large an overload's result can be.
enum class Reach : uint8_t {
  BROADCASTS,  // as its tensors broadcast
  REDUCES,     // small beside its input
  JOINS,       // as its inputs together
  LOOKS_UP,    // its first tensor once for each index
  SELECTS,     // one slice of its first tensor for each index, and the rest is not read
  UPDATES,     // as its values, written into its first tensor in place
};

class Size {
 public:
  explicit Size(Reach reach) : reach_(reach) {}

  C10_ALWAYS_INLINE void add(const at::Tensor& tensor) {
    if (!tensor.defined() || is_number(tensor)) return;
    if (++count_ > MAX_TENSORS) inputs_ = INFINITY;
    bool is_table = count_ == 1 && reach_ >= Reach::LOOKS_UP;
    if (is_table || reach_ != Reach::SELECTS) widest_ = std::max(widest_, tensor.itemsize());
    if (!is_table || reach_ == Reach::LOOKS_UP) inputs_ += double(tensor.numel()) * tensor.itemsize();
    auto sizes = tensor.sizes();
    if (is_table) {
      table_ = sizes;
      factor_ = tensor.numel();
      return;
    }
    for (size_t dim = 0; dim < sizes.size(); dim++) {
      int64_t size = sizes[sizes.size() - 1 - dim];
      if (dim >= MAX_DIMS) factor_ *= size;
      else if (dim < dims_) broadcast_[dim] = std::max(broadcast_[dim], size);
      else broadcast_[dims_++] = size;
    }
  }

  // An integer argument, or the place of an index in a list.
  C10_ALWAYS_INLINE void add_dim(int64_t dim) {
    if (reach_ != Reach::SELECTS) return;
    size_t wrapped = dim < 0 ? dim + table_.size() : dim;
    if (wrapped < table_.size() && table_[wrapped]) factor_ /= table_[wrapped];
  }

  C10_ALWAYS_INLINE double bytes() const {
    if (reach_ == Reach::REDUCES) return inputs_;
    if (reach_ == Reach::JOINS || reach_ == Reach::UPDATES) return 2 * inputs_;
    double result = factor_ * widest_;
    for (size_t dim = 0; dim < dims_; dim++) result *= broadcast_[dim];
    return inputs_ + (reach_ == Reach::SELECTS ? 2 * result : result);
  }

 private:
  static constexpr size_t MAX_DIMS = 8;
  static constexpr size_t MAX_TENSORS = 8;  // native may launch a kernel for each, however small

  Reach reach_;
  c10::IntArrayRef table_;
  double inputs_ = 0, factor_ = 1;
  size_t widest_ = 0, dims_ = 0, count_ = 0;
  int64_t broadcast_[MAX_DIMS];  // innermost dim first
};

}  // namespace opreg
