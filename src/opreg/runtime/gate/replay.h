// What `Runner.run` does in Python, for kernels that the CUDA driver launches: allocate, and
// launch. The driver's functions arrive as addresses, so this builds without CUDA's headers.

#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include "call.h"

namespace opreg {

// As `core/fastcall.py` packs it.
struct Kernel {
  int (*get_context)(void**);
  int (*set_context)(void*);
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**);
  void *context, *function;
  uint64_t threads, shared_bytes;
  uint64_t arguments, parameters;  // those past the arguments are scratch pointers, left null
};

using Integers = std::vector<int64_t>;

class Replay {
 public:
  // Tensors are named by position: the call's own, and then the allocated ones.
  using Allocation = std::tuple<Integers, Integers, at::ScalarType>;  // sizes, strides, dtype
  using Launch = std::tuple<std::string, unsigned, Integers,
                            Integers>;  // a `Kernel`, programs, pointers, scalars
  using Input =
      std::tuple<int64_t, int64_t, bool>;  // position, bytes spanned, may be the written tensor

  // `sample` is any tensor from the device's allocator. A position of -1 stands for no tensor:
  // an undefined result, a null pointer, or `written` in a call that writes to none of its own.
  Replay(const at::Tensor& sample, uintptr_t stream_of, std::vector<Allocation> allocations,
         std::vector<Launch> launches, Integers results, int64_t written, int64_t written_bytes,
         std::vector<Input> inputs, std::optional<Allocation> resized)
      : device_(sample.device()),
        keys_(c10::computeDispatchKey(sample.scalar_type(), at::kStrided, device_)),
        allocator_(sample.storage().allocator()),
        stream_of_(reinterpret_cast<decltype(stream_of_)>(stream_of)),
        allocations_(std::move(allocations)),
        launches_(std::move(launches)),
        results_(std::move(results)),
        written_(written),
        written_bytes_(written_bytes),
        inputs_(std::move(inputs)),
        resized_(std::move(resized)) {
    TORCH_CHECK(allocator_, "the sample tensor has no allocator");
    for (const auto& [packed, programs, pointers, scalars] : launches_)
      TORCH_CHECK(packed.size() == sizeof(Kernel) &&
                      unpack(packed).arguments == pointers.size() + scalars.size(),
                  "the arguments do not fit the compiled kernel");
  }

  // Replaces the call's `arguments` on the stack by its results. False leaves the call to native.
  bool run(Tensors tensors, size_t arguments, torch::jit::Stack& stack) const {
    c10::DeviceGuard guard(device_);
    if (resized_ && !resize(*tensors[written_])) return false;
    if (written_ >= 0) tensors[written_]->mutable_data_ptr();  // ends any copy-on-write sharing
    c10::SmallVector<int64_t, 16> addresses;
    for (const at::Tensor* tensor : tensors) addresses.push_back(address_of(*tensor));
    if (written_ >= 0 && overlaps(addresses)) return false;

    c10::SmallVector<at::Tensor, 4> allocated;
    allocated.reserve(allocations_.size());
    for (const auto& [sizes, strides, dtype] : allocations_) {
      allocated.emplace_back(
          at::detail::empty_strided_generic(sizes, strides, allocator_, keys_, dtype));
      tensors.push_back(&allocated.back());
      addresses.push_back(address_of(allocated.back()));
    }
    for (const Launch& each : launches_) launch(each, addresses);

    c10::SmallVector<at::Tensor, 4> results;
    for (int64_t position : results_)
      results.push_back(position < 0 ? at::Tensor() : *tensors[position]);
    torch::jit::drop(stack, arguments);
    for (at::Tensor& result : results) stack.emplace_back(std::move(result));
    return true;
  }

 private:
  c10::Device device_;
  c10::DispatchKeySet keys_;
  c10::Allocator* allocator_;
  int32_t (*stream_of_)(int32_t device, void** stream);
  std::vector<Allocation> allocations_;
  std::vector<Launch> launches_;
  Integers results_;
  int64_t written_, written_bytes_;
  std::vector<Input> inputs_;
  std::optional<Allocation> resized_;  // what an empty `out` becomes

  static int64_t address_of(const at::Tensor& tensor) {
    return reinterpret_cast<intptr_t>(tensor.const_data_ptr());
  }

  static Kernel unpack(const std::string& packed) {
    Kernel kernel;
    std::memcpy(&kernel, packed.data(), sizeof kernel);
    return kernel;
  }

  bool resize(const at::Tensor& out) const {
    if (out.storage().nbytes() || out.storage_offset()) return false;
    const auto& [sizes, strides, dtype] = *resized_;
    c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    out.resize_(sizes).as_strided_(sizes, strides);
    return true;
  }

  bool overlaps(c10::ArrayRef<int64_t> addresses) const {
    int64_t start = addresses[written_], end = start + written_bytes_;
    for (auto [position, bytes, may_be_written] : inputs_) {
      int64_t address = addresses[position];
      if (address < end && start < address + bytes && !(may_be_written && address == start))
        return true;
    }
    return false;
  }

  void launch(const Launch& each, c10::ArrayRef<int64_t> addresses) const {
    const auto& [packed, programs, pointers, scalars] = each;
    Kernel kernel = unpack(packed);
    c10::SmallVector<int64_t, 64> values;  // a 32-bit parameter reads the low half
    for (int64_t position : pointers) values.push_back(position < 0 ? 0 : addresses[position]);
    values.append(scalars.begin(), scalars.end());
    values.resize(kernel.parameters, 0);
    c10::SmallVector<void*, 64> parameters;
    for (int64_t& value : values) parameters.push_back(&value);

    void *stream = nullptr, *context = nullptr;
    TORCH_CHECK(!stream_of_(device_.index(), &stream), "the current stream cannot be read");
    int status = kernel.get_context(&context);
    // A thread that has not used the device has no context yet.
    if (!status && !context) status = kernel.set_context(kernel.context);
    if (!status)
      status = kernel.launch(kernel.function, programs, 1, 1, kernel.threads, 1, 1,
                             kernel.shared_bytes, stream, parameters.data(), nullptr);
    TORCH_CHECK(status != 710, "CUDA error: device-side assert triggered");
    TORCH_CHECK(!status, "CUDA error ", status, " at a kernel launch");
  }
};

}  // namespace opreg
