# For any NVIDIA card. A launch from the gate costs the host less than PyTorch's own, so these ops
# take small calls too. They give native's bits, and so never wait for a compile.
version: 2
backend: nvidia
ops:
  add: &small_too
    strided: &any_size {native_below: 0}
    converted: *any_size
    dense: {use: kernel, native_below: 0, native_above: 128 MiB}
  sub: *small_too
  mul: *small_too
  neg: *small_too
  copy_:
    strided: *any_size
    converted: *any_size
    dense: &to_32_mib {use: kernel, native_below: 0, native_above: 32 MiB}
  fill_:
    dense: *to_32_mib
  # Level with PyTorch on contiguous inputs, and twice as fast on slices, such as rotary's halves.
  cat:
    aligned: {use: kernel}
