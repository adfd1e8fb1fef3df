# For any MLU. Nobody has measured these, and the thresholds are guesses: `opreg tune` replaces both.
# A block that would overflow NRAM is cut down to fit. Indices and addresses are 64-bit, which chips
# before arch 600 need enable_soft_i64 for.
version: 2
backend: cambricon
ops:
  moe_sum:
    "*":
      config: {BLOCK_SIZE: 7168, num_stages: 1, enable_soft_i64: true}
      candidates: [{BLOCK_SIZE: [512, 2048, 4096, 5120, 7168], num_stages: [1, 3]}]
  gather:
    rows:
      config: {BLOCK_SIZE: 7168, num_stages: 1, enable_soft_i64: true}
      native_below: 1 MiB
      candidates: [{BLOCK_SIZE: [512, 2048, 4096, 5120, 7168], num_stages: [1, 3]}]
    # One transfer for each element, unless the compiler does better.
    elements:
      use: native
      config: {BLOCK_SIZE: 2048, num_stages: 1, enable_soft_i64: true}
      candidates: [{BLOCK_SIZE: [512, 1024, 2048, 3072]}]
  # Each call uploads a table, so small ones go native. The size is that of an average input.
  cat:
    # On an H100, PyTorch copies contiguous inputs as fast.
    split:
      use: native
      config: {BLOCK_SIZE: 16000, num_stages: 1, enable_soft_i64: true}
      native_below: 1 MiB
      candidates: [{BLOCK_SIZE: [512, 2048, 6000, 8192, 16000, 24000, 32000], num_stages: [1, 3]}]
    tiles:
      config: {BLOCK_SIZE: 16000, num_stages: 1, enable_soft_i64: true}
      native_below: 1 MiB
      candidates: [{BLOCK_SIZE: [512, 2048, 6000, 8192, 16000, 24000, 32000], num_stages: [1, 3]}]
    # At this size the upload may cost more than the copy.
    per_core:
      use: native
      config: {BLOCK_SIZE: 6000, num_stages: 1, enable_soft_i64: true}
      candidates: [{BLOCK_SIZE: [512, 2048, 6000, 24000]}]
