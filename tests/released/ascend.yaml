# Every op, class and setting of opreg 0.1.0. It must open for good: never edit it.
version: 1
backend: ascend
ops:
  cat:
    adjacent:
      config: {BUFFER_BYTES: 131072, multibuffer: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BUFFER_BYTES: [8192, 524288]
      - multibuffer: [false, true]
    converted:
      config: {BUFFER_BYTES: 131072, multibuffer: true}
    strided:
      config: {BUFFER_BYTES: 131072, multibuffer: true}
  gather:
    rows:
      config: {BLOCK_SIZE: 4096, multibuffer: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK_SIZE: [64, 32768]
      - multibuffer: [false, true]
      - num_warps: [4, 64]
      - shared_mem_dynamic_size: [8192, 221184]
      - enable_simt_reorder_instruction: [false, true]
    lines:
      config: {BLOCK_SIZE: 1024, multibuffer: true}
    elements:
      config: {BLOCK_SIZE: 512, multibuffer: true}
  moe_sum:
    top2:
      config: {BLOCK_SIZE: 8192, BLOCK_SIZE_SUB: 4096, multibuffer: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK_SIZE: [64, 131072]
      - BLOCK_SIZE_SUB: [64, 32768]
      - multibuffer: [false, true]
    any_k:
      config: {BLOCK_SIZE: 8192, BLOCK_SIZE_SUB: 4096, multibuffer: true}
    strided:
      config: {BLOCK_SIZE: 4096, BLOCK_SIZE_SUB: 512, multibuffer: true}
    routed:
      config: {BLOCK_SIZE: 8192, BLOCK_SIZE_SUB: 4096, multibuffer: true}
