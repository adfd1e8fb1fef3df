# Every op, class and setting of opreg 0.1.0. It must open for good: never edit it.
version: 1
backend: cambricon
ops:
  cat:
    per_core:
      config: {BLOCK_SIZE: 6000, num_stages: 1, enable_soft_i64: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK_SIZE: [512, 32000]
      - num_stages: [1, 2, 3]
      - enable_soft_i64: [false, true]
    split:
      config: {BLOCK_SIZE: 16000, num_stages: 1, enable_soft_i64: true}
    tiles:
      config: {BLOCK_SIZE: 16000, num_stages: 1, enable_soft_i64: true}
  gather:
    rows:
      config: {BLOCK_SIZE: 7168, num_stages: 1, enable_soft_i64: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK_SIZE: [512, 32000]
      - num_stages: [1, 2, 3]
      - enable_soft_i64: [false, true]
    elements:
      config: {BLOCK_SIZE: 2048, num_stages: 1, enable_soft_i64: true}
  moe_sum:
    top2:
      config: {BLOCK_SIZE: 7168, num_stages: 1, enable_soft_i64: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK_SIZE: [512, 32000]
      - num_stages: [1, 2, 3]
      - enable_soft_i64: [false, true]
    any_k:
      config: {BLOCK_SIZE: 7168, num_stages: 1, enable_soft_i64: true}
    strided:
      config: {BLOCK_SIZE: 7168, num_stages: 1, enable_soft_i64: true}
    routed:
      config: {BLOCK_SIZE: 7168, num_stages: 1, enable_soft_i64: true}
