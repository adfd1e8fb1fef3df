# For any Ascend chip. Nobody has measured these: they are sized to leave room in a 192 KiB buffer,
# and the native_below values are guesses. `opreg tune` replaces both.
version: 1
backend: ascend
ops:
  moe_sum:
    top2: &adjacent
      config: {BLOCK_SIZE: 8192, BLOCK_SIZE_SUB: 4096, multibuffer: true}
      candidates:
        - {BLOCK_SIZE: [4096, 8192], BLOCK_SIZE_SUB: [1024, 2048, 4096], multibuffer: [true, false]}
    any_k: *adjacent
    routed: *adjacent
    strided:
      config: {BLOCK_SIZE: 4096, BLOCK_SIZE_SUB: 512, multibuffer: true}
      candidates: [{BLOCK_SIZE: [1024, 4096], BLOCK_SIZE_SUB: [256, 512]}]
  gather:
    # Each call waits for its kernel, to learn of a bad index, so it must be large to pay.
    rows:
      config: {BLOCK_SIZE: 4096, multibuffer: true}
      native_below: 16777216
      candidates: [{BLOCK_SIZE: [1024, 4096, 8192], multibuffer: [true, false]}]
    lines:
      config: {BLOCK_SIZE: 1024, multibuffer: true}
      native_below: 16777216
      candidates: [{BLOCK_SIZE: [512, 1024, 2048], multibuffer: [true, false]}]
    elements:
      measure_first: true # compiles to scalar loops
      config: {BLOCK_SIZE: 512, multibuffer: true}
      candidates: [{BLOCK_SIZE: [128, 256, 512]}]
  cat:
    # Each call uploads a table, so small ones go native. The size is that of an average input.
    adjacent: &tiles
      config: {BUFFER_BYTES: 131072, multibuffer: true}
      native_below: 1048576
      candidates: [{BUFFER_BYTES: [32768, 65536, 131072], multibuffer: [true, false]}]
    converted: *tiles
    strided: *tiles
