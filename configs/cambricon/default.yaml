# For any MLU. Nobody has measured these, and the native_below values are guesses: `opreg tune`
# replaces both. A block that would overflow NRAM is cut down to fit. Indices and addresses are
# 64-bit, which chips before arch 600 need enable_soft_i64 for.
version: 1
backend: cambricon
ops:
  moe_sum:
    top2: &rows
      config: {BLOCK_SIZE: 7168, num_stages: 1, enable_soft_i64: true}
      candidates: [{BLOCK_SIZE: [512, 2048, 4096, 5120, 7168], num_stages: [1, 3]}]
    any_k: *rows
    routed: *rows
    strided: *rows
  gather:
    rows: {<<: *rows, native_below: 1048576}
    elements:
      measure_first: true # one transfer for each element, unless the compiler does better
      config: {BLOCK_SIZE: 2048, num_stages: 1, enable_soft_i64: true}
      candidates: [{BLOCK_SIZE: [512, 1024, 2048, 3072]}]
  cat:
    # Each call uploads a table, so small ones go native. The size is that of an average input.
    split: &runs
      config: {BLOCK_SIZE: 16000, num_stages: 1, enable_soft_i64: true}
      native_below: 1048576
      candidates:
        - {BLOCK_SIZE: [512, 2048, 6000, 8192, 16000, 24000, 32000], num_stages: [1, 3]}
    tiles: *runs
    per_core:
      measure_first: true # at this size the upload may cost more than the copy
      config: {BLOCK_SIZE: 6000, num_stages: 1, enable_soft_i64: true}
      candidates: [{BLOCK_SIZE: [512, 2048, 6000, 24000]}]
