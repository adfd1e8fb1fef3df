# Every op, class and setting of opreg 0.1.0. It must open for good: never edit it.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  cat:
    aligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: false}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [256, 65536]
      - TILE_BYTES: [4096, 262144]
      - TILE_ROWS: [16, 256]
      - num_warps: [1, 32]
      - evict_first: [false, true]
    unaligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
    converted:
      config: {BLOCK: 512, num_warps: 8, evict_first: false}
    many:
      config: {BLOCK: 1024, num_warps: 8, evict_first: false}
    many_strided:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
    many_unaligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
    many_converted:
      config: {BLOCK: 256, num_warps: 4, evict_first: true}
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 4}
  gather:
    expanded:
      config: {method: flat, BLOCK: 512, num_warps: 8}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - method: [flat, strips, staged]
      - BLOCK: [64, 65536]
      - STRIP: [1, 64]
      - STAGED_BYTES: [1024, 131072]
      - num_warps: [1, 32]
    sparse:
      config: {method: flat, BLOCK: 256, num_warps: 8}
    inner_2k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 8192, STRIP: 1}
    inner_4k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 4096, STRIP: 1}
    inner_8k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 8192, STRIP: 1}
    inner_16k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
    inner_32k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
    inner_64k:
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 32768, STRIP: 1}
    inner_128k:
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 32768, STRIP: 1}
    outer_2k:
      config: {method: staged, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
    outer_4k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
    outer_8k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
    outer_16k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
    outer_32k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 32}
    outer_64k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
    outer_128k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
    transposed_2k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 16}
    transposed_4k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 16}
    transposed_8k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
    transposed_16k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
    transposed_32k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
    transposed_64k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
    transposed_128k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
    inner_long:
      config: {method: flat, BLOCK: 16384, num_warps: 8, STAGED_BYTES: 32768, STRIP: 1}
    outer_long:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
    transposed_long:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
  embedding_dense_backward: {}
  indexing:
    take_rows:
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - TILE_BYTES: [128, 262144]
      - ROW_BYTES: [32, 262144]
      - STRIP_BYTES: [32, 262144]
      - WINDOW: [16, 1024]
      - num_warps: [1, 32]
      - evict_first: [false, true]
      - UNROLL: [1, 2, 4, 8]
      - BLOCK: [64, 1024]
      - SLAB_BYTES: [1024, 67108864]
    take_slices:
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true}
    take_lines:
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, BLOCK: 128, num_warps: 8, evict_first: false, STRIP_BYTES: 512,
        WINDOW: 64, UNROLL: 2}
    take_elements:
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 128, num_warps: 16, evict_first: false}
    put_rows:
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true}
    put_lines:
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, BLOCK: 128, num_warps: 8, evict_first: false, STRIP_BYTES: 512,
        WINDOW: 64, UNROLL: 2}
    put_elements:
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, BLOCK: 128, num_warps: 4, evict_first: true}
    points:
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, BLOCK: 128, num_warps: 4, evict_first: true}
    atomic_rows:
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true}
    atomic_elements:
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, BLOCK: 128, num_warps: 4, evict_first: true}
    add_lines:
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, BLOCK: 128, num_warps: 8, evict_first: false, STRIP_BYTES: 512,
        WINDOW: 64, UNROLL: 2}
    slabs:
      config: {TILE_BYTES: 512, ROW_BYTES: 512, BLOCK: 128, num_warps: 4, evict_first: true, SLAB_BYTES: 16777216}
    slabs_inner:
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, BLOCK: 128, num_warps: 4, evict_first: true}
    sum_table:
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true, STRIP_BYTES: 512,
        WINDOW: 64, UNROLL: 2}
    sum_rows:
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true, STRIP_BYTES: 512,
        WINDOW: 64, UNROLL: 2}
    sum_elements:
      config: {TILE_BYTES: 512, ROW_BYTES: 512, BLOCK: 128, num_warps: 4, evict_first: true, STRIP_BYTES: 512,
        WINDOW: 64, UNROLL: 2}
    sum_sparse:
      config: {TILE_BYTES: 512, ROW_BYTES: 512, BLOCK: 128, num_warps: 4, evict_first: true, STRIP_BYTES: 512,
        WINDOW: 64, UNROLL: 2}
  index: {}
  index_add: {}
  index_copy: {}
  index_put: {}
  index_select: {}
  scatter: {}
  scatter_add: {}
  merge_rows:
    short_rows:
      config: {BLOCK: 1024, ROWS: 64, CHUNK: 16, UNROLL: 4, num_warps: 4}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 262144]
      - ROWS: [1, 1024]
      - num_warps: [1, 32]
      - CHUNK: [8, 16, 32, 64]
      - UNROLL: [4, 8, 16]
    long_rows:
      config: {BLOCK: 1024, ROWS: 64, CHUNK: 32, UNROLL: 8, num_warps: 4}
    unaligned:
      config: {BLOCK: 512, ROWS: 32, CHUNK: 16, UNROLL: 4, num_warps: 4}
  moe_permute:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 262144]
      - ROWS: [1, 1024]
      - num_warps: [1, 32]
    long_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
  moe_sort:
    any:
      config: {BLOCK: 128, num_warps: 4}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [32, 4096]
      - num_warps: [1, 32]
  moe_sum:
    top2:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [16, 65536]
      - num_warps: [1, 32]
      - evict_first: [false, true]
    top4:
      config: {BLOCK: 256, num_warps: 8, evict_first: true}
    top8:
      config: {BLOCK: 256, num_warps: 8, evict_first: true}
    any_k:
      config: {BLOCK: 128, num_warps: 4, evict_first: true}
    strided:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
    routed:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
  moe_unpermute:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 262144]
      - ROWS: [1, 1024]
      - num_warps: [1, 32]
    long_rows:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
  moe_unpermute_backward:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 262144]
      - ROWS: [1, 1024]
      - num_warps: [1, 32]
    long_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
  relu: {}
  pointwise:
    dense:
      config: {BLOCK: 128, num_warps: 4, backwards: false}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [32, 65536]
      - backwards: [false, true]
      - TILE_BYTES: [1024, 524288]
      - TILE_ROWS: [8, 1024]
      - num_warps: [1, 32]
    converted:
      config: {BLOCK: 256, num_warps: 4, backwards: true}
    strided:
      config: {BLOCK: 256, num_warps: 4, backwards: false}
    masked:
      config: {BLOCK: 512, num_warps: 8}
    unaligned:
      config: {BLOCK: 128, num_warps: 4, backwards: false}
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 8}
  threshold_backward: {}
  leaky_relu: {}
  leaky_relu_backward: {}
  sigmoid_backward: {}
  tanh_backward: {}
  silu: {}
  silu_backward: {}
  gelu: {}
  gelu_backward: {}
  softplus: {}
  softplus_backward: {}
  elu: {}
  elu_backward: {}
  mish: {}
  mish_backward: {}
  hardtanh_backward: {}
  hardsigmoid: {}
  hardsigmoid_backward: {}
  hardswish: {}
  hardswish_backward: {}
  add: {}
  sub: {}
  mul: {}
  div: {}
  floor_divide: {}
  fmod: {}
  remainder: {}
  maximum: {}
  minimum: {}
  addcmul: {}
  addcdiv: {}
  lerp: {}
  pow: {}
  clamp: {}
  clamp_min: {}
  clamp_max: {}
  eq: {}
  ne: {}
  lt: {}
  le: {}
  gt: {}
  ge: {}
  logical_and: {}
  logical_or: {}
  logical_xor: {}
  logical_not: {}
  bitwise_and: {}
  bitwise_or: {}
  bitwise_xor: {}
  bitwise_not: {}
  copy_: {}
  fill_: {}
  where: {}
  masked_fill: {}
  neg: {}
  abs: {}
  sign: {}
  floor: {}
  ceil: {}
  trunc: {}
  round: {}
  reciprocal: {}
  sqrt: {}
  rsqrt: {}
  sigmoid: {}
  exp: {}
  exp2: {}
  log: {}
  log2: {}
  sin: {}
  cos: {}
  erf: {}
  expm1: {}
  log10: {}
  log1p: {}
  tanh: {}
  cumsum:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 131072]
      - WIDTH: [16, 131072]
      - TASKS_PER_CORE: [1, 256]
      - num_warps: [1, 32]
      - stages: [1, 6]
      - evict_first: [false, true]
      - patience: [0, 1024]
      - registers: [0, 248]
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 64, registers: 64}
    outer_short:
      config: {BLOCK: 2048, WIDTH: 32, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
    outer:
      config: {BLOCK: 2048, WIDTH: 16, num_warps: 4, TASKS_PER_CORE: 1, stages: 4, evict_first: false,
        patience: 0, registers: 0}
    narrow:
      config: {BLOCK: 256, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
    single:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
  layer_norm: {}
  norm:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 131072]
      - WIDTH: [16, 131072]
      - TASKS_PER_CORE: [1, 256]
      - num_warps: [1, 32]
      - stages: [1, 6]
      - evict_first: [false, true]
      - patience: [0, 1024]
      - registers: [0, 248]
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 64}
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 64, registers: 64}
    outer_short:
      config: {BLOCK: 2048, WIDTH: 32, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
    outer:
      config: {BLOCK: 4096, WIDTH: 16, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
    narrow:
      config: {BLOCK: 256, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
  rms_norm: {}
  layer_norm_backward: {}
  norm_backward:
    short:
      config: {BLOCK: 2048, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 3, stages: 3, evict_first: false}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 131072]
      - WIDTH: [16, 131072]
      - TASKS_PER_CORE: [1, 256]
      - num_warps: [1, 32]
      - stages: [1, 6]
      - evict_first: [false, true]
    long:
      config: {BLOCK: 2048, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 2, stages: 4, evict_first: false}
  rms_norm_backward: {}
  amax: {}
  reduce:
    short:
      config: {BLOCK: 1024, WIDTH: 512, num_warps: 4, TASKS_PER_CORE: 16, stages: 1, evict_first: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 131072]
      - WIDTH: [16, 131072]
      - TASKS_PER_CORE: [1, 256]
      - num_warps: [1, 32]
      - stages: [1, 6]
      - evict_first: [false, true]
    medium:
      config: {BLOCK: 1024, WIDTH: 512, num_warps: 2, TASKS_PER_CORE: 16, stages: 1, evict_first: true}
    long:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 32, stages: 1, evict_first: true}
    outer_short:
      config: {BLOCK: 2048, WIDTH: 512, num_warps: 2, TASKS_PER_CORE: 8, stages: 1, evict_first: true}
    outer:
      config: {BLOCK: 4096, WIDTH: 64, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: true}
    narrow:
      config: {BLOCK: 256, WIDTH: 64, num_warps: 1, TASKS_PER_CORE: 8, stages: 1, evict_first: false}
  amin: {}
  argmax: {}
  argmin: {}
  mean: {}
  sum: {}
  softmax:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 131072]
      - WIDTH: [16, 131072]
      - TASKS_PER_CORE: [1, 256]
      - num_warps: [1, 32]
      - stages: [1, 6]
      - evict_first: [false, true]
      - patience: [0, 1024]
      - registers: [0, 248]
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 64, registers: 64}
    outer_short:
      config: {BLOCK: 2048, WIDTH: 32, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
    outer:
      config: {BLOCK: 4096, WIDTH: 32, num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
    narrow:
      config: {BLOCK: 256, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8, stages: 1, evict_first: false,
        patience: 0, registers: 0}
  log_softmax: {}
  log_softmax_backward: {}
  softmax_backward: {}
  topk:
    router:
      config: {BLOCK: 2048, num_warps: 4, evict_first: true}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 131072]
      - num_warps: [1, 32]
      - evict_first: [false, true]
    long:
      config: {BLOCK: 2048, num_warps: 4, evict_first: true}
    outer:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
  take_rows:
    short_rows:
      config: {BLOCK: 4096, ROWS: 128, num_warps: 4}
      native_below: 4096
      native_above: null
      measure_first: false
      candidates:
      - BLOCK: [64, 262144]
      - ROWS: [1, 1024]
      - num_warps: [1, 32]
    long_rows:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
    unaligned:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
