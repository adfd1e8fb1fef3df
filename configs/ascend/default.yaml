# For any Ascend chip. Nobody has measured these: they are sized to leave room in a 192 KiB buffer,
# and the thresholds are guesses. `opreg tune` replaces both.
version: 2
backend: ascend
ops:
  moe_sum:
    "*":
      config: {BLOCK_SIZE: 8192, BLOCK_SIZE_SUB: 4096, multibuffer: true}
      candidates:
        - {BLOCK_SIZE: [4096, 8192], BLOCK_SIZE_SUB: [1024, 2048, 4096], multibuffer: [true, false]}
    strided:
      config: {BLOCK_SIZE: 4096, BLOCK_SIZE_SUB: 512}
      candidates: [{BLOCK_SIZE: [1024, 4096], BLOCK_SIZE_SUB: [256, 512]}]
  # Each call waits for its kernel, to learn of a bad index, so it must be large to pay.
  gather:
    rows:
      config: {BLOCK_SIZE: 4096, multibuffer: true}
      native_below: 16 MiB
      candidates: [{BLOCK_SIZE: [1024, 4096, 8192], multibuffer: [true, false]}]
    lines:
      config: {BLOCK_SIZE: 1024, multibuffer: true}
      native_below: 16 MiB
      candidates: [{BLOCK_SIZE: [512, 1024, 2048], multibuffer: [true, false]}]
    # Compiles to scalar loops.
    elements:
      use: native
      config: {BLOCK_SIZE: 512, multibuffer: true}
      candidates: [{BLOCK_SIZE: [128, 256, 512]}]
  # Each call uploads a table, so small ones go native. The size is that of an average input.
  cat:
    "*":
      config: {BUFFER_BYTES: 131072, multibuffer: true}
      native_below: 1 MiB
      candidates: [{BUFFER_BYTES: [32768, 65536, 131072], multibuffer: [true, false]}]
    # On an H100, PyTorch copies contiguous inputs as fast.
    adjacent: {use: native}
  # These check indices too.
  indexing:
    take_rows: {native_below: 16 MiB}
    put_rows: {native_below: 16 MiB}
    atomic_rows: {native_below: 16 MiB}
    take_slices: {native_below: 16 MiB}
  # A scan along memory compiles to a scalar loop.
  cumsum:
    short: {use: native}
    medium: {use: native}
    long: {use: native}
    single: {use: native}
