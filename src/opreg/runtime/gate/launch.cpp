// Allocate a route's tensors, and launch its kernels.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include "route.h"

namespace opreg {
namespace {

using Numbers = Route::Numbers;

int64_t address_of(const c10::TensorImpl& tensor) {
  return reinterpret_cast<intptr_t>(tensor.data());
}

int64_t span_of(const c10::TensorImpl& tensor) {
  if (!tensor.numel()) return 0;
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); dim++)
    last += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
  return (last + 1) * tensor.itemsize();
}

bool overlaps(const c10::TensorImpl& input, const c10::TensorImpl& out, bool elementwise) {
  int64_t start = address_of(input), span = span_of(input), out_start = address_of(out);
  if (!span || start >= out_start + span_of(out) || out_start >= start + span) return false;
  return !(elementwise && start == out_start && input.dtype() == out.dtype() &&
           input.sizes() == out.sizes() && input.strides() == out.strides());
}

bool any_overlaps(const Call& call, size_t written) {
  struct Range {
    int64_t start, end;
    bool is_written;
  };
  std::vector<Range> ranges;
  for (size_t n = 0; n < call.tensors.size(); n++)
    if (int64_t start = address_of(*call.tensors[n]), span = span_of(*call.tensors[n]); span)
      ranges.push_back({start, start + span, n < written});
  std::sort(ranges.begin(), ranges.end(), [](auto& a, auto& b) { return a.start < b.start; });
  int64_t end = 0, written_end = 0;
  for (const Range& each : ranges) {
    if (each.start < (each.is_written ? end : written_end)) return true;
    end = std::max(end, each.end);
    if (each.is_written) written_end = each.end;
  }
  return false;
}

uint64_t hash_of(Numbers addresses) {
  uint64_t hash = 1;
  for (int64_t address : addresses) hash = ((hash ^ hash >> 29) + address) * 0x9E3779B97F4A7C15;
  return hash;
}

// CUDA's CUlaunchAttribute and CUlaunchConfig.
struct Attribute {
  int id;
  union {
    int flag;
    uint64_t room[8];
  } value;
};

struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned count;
};

void* current_stream(const CudaKernel& kernel, int device) {
  void *stream = nullptr, *context = nullptr;
  TORCH_CHECK(!kernel.get_stream(device, &stream), "the current stream cannot be read");
  int status = kernel.get_context(&context);
  // A thread that has not used the device has no context yet.
  if (!status && !context) status = kernel.set_context(kernel.context);
  TORCH_CHECK(!status, "CUDA error ", status, " before a kernel launch");
  return stream;
}

// Upload a small table through the driver. Null leaves it to Python, which takes 15 µs longer.
c10::DataPtr copied(const CudaKernel& kernel, int device, c10::Allocator& allocator,
                    std::string_view bytes) {
  constexpr size_t INLINE_BYTES = 1 << 16;  // as in `core/gpu.py`
  if (!kernel.copy || bytes.size() > INLINE_BYTES) return {};
  void* stream = current_stream(kernel, device);
  if (int status = 0; kernel.get_capture(stream, &status) || status) return {};
  c10::DataPtr table = allocator.allocate(bytes.size());
  if (kernel.copy(table.get(), bytes.data(), bytes.size(), stream)) return {};
  return table;
}

void launch(const CudaKernel& kernel, int device, Numbers grid, c10::SmallVector<int64_t, 64>& values) {
  values.resize(kernel.parameters, 0);  // Triton's pointer for profiles stays null
  c10::SmallVector<void*, 64> parameters;
  for (int64_t& value : values) parameters.push_back(&value);  // 32-bit ones read the low half

  constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6;
  Attribute early{PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  Config config{{unsigned(grid[0]), unsigned(grid[1]), unsigned(grid[2])},
                {unsigned(kernel.threads), 1, 1},
                unsigned(kernel.shared_bytes),
                current_stream(kernel, device),
                &early,
                unsigned(kernel.starts_early)};
  int status = kernel.launch(&config, kernel.function, parameters.data(), nullptr);
  TORCH_CHECK(status != 710, "CUDA error: device-side assert triggered");
  TORCH_CHECK(!status, "CUDA error ", status, " at a kernel launch");
}

bool is_capturing(const CudaKernel& kernel, int device) {
  void* stream = nullptr;
  int status = 0;
  return !kernel.get_stream(device, &stream) && !kernel.get_capture(stream, &status) && status;
}

}  // namespace

[[gnu::hot]] std::string Route::run(const Call& call, Numbers filled, Results& out) const {
  auto take = [next = filled.data()](size_t count) mutable {
    return Numbers(std::exchange(next, next + count), count);
  };
  c10::Device device = call.tensors[0]->device();
  c10::DeviceGuard guard(device);

  c10::TensorImpl* target = written == NOTHING ? nullptr : call.tensors[written];
  if (resizes) {
    if (target->storage().nbytes() || target->storage_offset())
      return "out is empty, but has memory that others may share";
    Numbers sizes = take(allocations[0].rank), strides = take(allocations[0].rank);
    Inside inside;
    at::Tensor(handle_of(target)).resize_(sizes).as_strided_(sizes, strides);
  } else if (updates) {
    for (size_t n = 0; n < updates; n++) call.tensors[n]->mutable_data();
  } else if (target) {
    target->mutable_data();  // ends any copy-on-write sharing
    for (size_t n = 0; n < call.tensors.size(); n++)
      if (int64_t(n) != written && overlaps(*call.tensors[n], *target, elementwise))
        return "out may overlap an input";
  }

  c10::SmallVector<int64_t, 16> addresses;
  for (const c10::TensorImpl* tensor : call.tensors) addresses.push_back(address_of(*tensor));
  if (uint64_t hash = updates ? hash_of(addresses) : 0; hash != apart) {
    if (any_overlaps(call, updates)) return "a tensor that is updated may overlap another";
    apart = hash;
  }
  const CudaKernel* driver = !launches.empty() && launches[0].kernel ? &*launches[0].kernel : nullptr;
  c10::SmallVector<at::TensorBase, 4> allocated;
  for (auto [rank, dtype, is_on_host] : c10::ArrayRef(allocations).slice(resizes)) {
    Numbers sizes = take(rank), strides = take(rank);
    // A graph's results must be on its device, so there PyTorch moves its seeds too.
    if (is_on_host && !(driver && is_capturing(*driver, device.index()))) {
      allocated.push_back(at::detail::empty_strided_cpu(sizes, strides, dtype));
    } else if (allocator) {
      c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, device));
      allocated.push_back(at::detail::empty_strided_generic(sizes, strides, allocator, keys, dtype));
    } else {
      Inside inside;
      allocated.push_back(at::empty_strided(sizes, strides, at::dtype(dtype).device(device)));
    }
    addresses.push_back(address_of(*allocated.back().unsafeGetTensorImpl()));
  }
  c10::DataPtr copy;
  at::TensorBase uploaded;
  if (upload) {
    std::string bytes(8 * table.size(), 0);
    for (size_t n = 0; n < table.size(); n++) std::memcpy(&bytes[8 * n], &addresses[table[n]], 8);
    bytes += tail;
    if (driver) copy = copied(*driver, device.index(), *allocator, bytes);
    if (!copy && !(uploaded = upload(bytes)).defined())
      return "a table of inputs cannot be uploaded during graph capture";
    addresses.push_back(reinterpret_cast<intptr_t>(copy ? copy.get() : uploaded.const_data_ptr()));
  }
  if (seed != NOTHING)
    if (auto refusal = draw(call, allocated[seed - call.tensors.size()]); !refusal.empty())
      return refusal;

  for (const Launch& each : launches) {
    Numbers grid = take(3), given = take(each.values);
    c10::SmallVector<int64_t, 64> values(given.begin(), given.end());
    for (auto [place, n] : each.pointers) values[place] = n == NOTHING ? 0 : addresses[n];
    int64_t programs = grid[0] * grid[1] * grid[2];
    if (!programs) continue;
    if (each.kernel) {
      c10::DataPtr scratch;
      if (each.kernel->scratch_bytes) scratch = allocator->allocate(programs * each.kernel->scratch_bytes);
      values.push_back(reinterpret_cast<intptr_t>(scratch.get()));
      launch(*each.kernel, device.index(), grid, values);
    } else if (std::string refusal = each.otherwise(grid, values); !refusal.empty()) {
      return refusal;
    }
  }

  for (size_t n = 0; counts_versions && n < updates; n++) call.tensors[n]->bump_version();
  out.written = target;
  out.integers.append(filled.end() - integers, filled.end());
  for (int64_t n : results) {
    bool is_new = n >= int64_t(call.tensors.size());
    out.tensors.push_back(is_new ? std::move(allocated[n - call.tensors.size()]) : at::TensorBase());
  }
  return "";
}

}  // namespace opreg
