// A quick upper bound on a call's `Plan.size`, by which small calls skip all other routing.

#pragma once

#include <c10/core/ScalarTypeToTypeMeta.h>
#include <c10/core/TensorImpl.h>

#include <algorithm>
#include <limits>

namespace opreg {

// In `x * 2.5`, PyTorch passes the number as a CPU tensor that type promotion treats specially.
// In `2 ** x` it makes such a tensor on the device, which the host cannot read.
inline bool is_number(const c10::TensorImpl& tensor) {
  return tensor.is_wrapped_number() && tensor.is_cpu();
}

// As torch 2.7's `toScalarType` is not const.
inline c10::ScalarType type_of(const c10::TensorImpl& tensor) {
  return c10::typeMetaToScalarType(tensor.dtype());
}

// How large an overload's result can be, in the order of `core.op.Bound`.
enum class Bound : uint8_t { BROADCAST, REDUCE, JOIN, LOOK_UP, SELECT, UPDATE, NONE };

constexpr size_t LONG_LIST = 8, PLAIN_DISCOUNT = 64;

class Size {
 public:
  int device = 0;  // the index of the first tensor's

  explicit Size(Bound bound) : bound_(bound) {}

  C10_ALWAYS_INLINE void add(const c10::TensorImpl& tensor) {
    if (!tensor.dtype_initialized() || is_number(tensor)) return;
    bool is_first = !dtypes_, is_table = is_first && bound_ >= Bound::LOOK_UP;
    if (is_first) device = tensor.device().index();
    dtypes_ |= bit(type_of(tensor));
    if (is_table || bound_ != Bound::SELECT) widest_ = std::max(widest_, tensor.itemsize());
    if (!is_table || bound_ == Bound::LOOK_UP) inputs_ += double(tensor.numel()) * tensor.itemsize();
    if (bound_ == Bound::REDUCE) return;
    if (bound_ == Bound::JOIN) return join(tensor);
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
    if (bound_ != Bound::SELECT) return;
    size_t wrapped = dim < 0 ? dim + table_.size() : dim;
    if (wrapped < table_.size() && table_[wrapped]) factor_ /= table_[wrapped];
  }

  C10_ALWAYS_INLINE double bytes() const {
    if (bound_ == Bound::REDUCE) return inputs_;
    if (bound_ == Bound::NONE) return std::numeric_limits<double>::max();
    if (bound_ == Bound::UPDATE) return 2 * inputs_;
    if (bound_ == Bound::JOIN) {
      bool converts = dtypes_ & (dtypes_ - 1);
      double total = elements_ * (converts ? 2 * widest_ : widest_);
      if (joined_ <= LONG_LIST || is_transposed_) return total;
      return total / joined_ / (converts || is_strided_ ? 1 : PLAIN_DISCOUNT);  // as `Cat` has it
    }
    double result = factor_ * (bound_ == Bound::BROADCAST ? promoted() : widest_);
    for (size_t dim = 0; dim < dims_; dim++) result *= broadcast_[dim];
    return inputs_ + (bound_ == Bound::SELECT ? 2 * result : result);
  }

  // A tensor of a list, at this place in it.
  C10_ALWAYS_INLINE void add_item(const c10::TensorImpl& tensor, int64_t place) {
    if (!tensor.dtype_initialized()) return;
    add(tensor);
    add_dim(place);
    joined_ += tensor.numel() > 0;
  }

 private:
  static constexpr size_t MAX_DIMS = 8;

  Bound bound_;
  c10::IntArrayRef table_;
  double inputs_ = 0, factor_ = 1, elements_ = 0;
  uint64_t dtypes_ = 0;
  size_t widest_ = 0, dims_ = 0, joined_ = 0;
  bool is_strided_ = false, is_transposed_ = false;
  int64_t broadcast_[MAX_DIMS];  // innermost dim first

  static constexpr uint64_t bit(c10::ScalarType dtype) { return uint64_t(1) << (int(dtype) & 63); }

  // The most bytes that an element of the result can have.
  size_t promoted() const {
    constexpr uint64_t halves = bit(c10::kHalf) | bit(c10::kBFloat16);
    constexpr uint64_t floats = halves | bit(c10::kFloat) | bit(c10::kDouble);
    return std::max<size_t>(widest_, !(dtypes_ & floats) ? 8 : (dtypes_ & halves) == halves ? 4 : 0);
  }

  void join(const c10::TensorImpl& tensor) {
    elements_ += tensor.numel();
    if (tensor.is_contiguous()) return;
    is_strided_ = true;
    is_transposed_ |= tensor.strides().back() != 1;
  }
};

}  // namespace opreg
