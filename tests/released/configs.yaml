# The config files that opreg 0.1.0 shipped, and the one in its docs. Never edit them.
--- # configs/amd/default.yaml
# For any AMD GPU. Nobody has measured these. A wave is 64 lanes, so each class has half the
# default's waves, for the same work in a lane, and no candidate passes 1,024 threads.
version: 1
backend: amd
ops:
  moe_sum:
    top2: &two
      config: {num_warps: 2}
      candidates: [{BLOCK: [256, 512, 1024], num_warps: [2, 4]}]
    top4: *two
    top8: *two
    any_k: *two
    routed: *two
    strided: *two
  cat:
    aligned: *two
    converted: *two
    many: *two
    many_strided: *two
    many_converted: *two
    unaligned: &elements
      config: {num_warps: 2}
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: [2, 4]}]
    many_unaligned: *elements
    transposed: &tiles
      config: {num_warps: 4}
      candidates: [{TILE_BYTES: [8192, 16384, 32768], TILE_ROWS: [64, 128], num_warps: [2, 4, 8]}]
    transposed_unaligned: {<<: *tiles, config: {num_warps: 2}}
  gather:
    expanded: *two
    sparse: *two
    # A compute unit has 64 KiB of shared memory, so longer lines are not staged.
    inner_2k: &short
      config: {num_warps: 2}
      candidates: &staged
        - {method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}
        - {method: staged, STAGED_BYTES: [8192, 32768], BLOCK: [2048, 4096], num_warps: [4, 8]}
    inner_4k: *short
    inner_8k: *short
    inner_16k: &medium {config: {num_warps: 4}, candidates: *staged}
    inner_32k: *medium
    inner_64k: &long
      config: {num_warps: 8}
      candidates: &cached [{method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}]
    inner_128k: *long
    inner_long: *long
    outer_2k: *medium
    outer_4k: *short
    outer_8k: *short
    outer_16k: *short
    outer_32k: &strips {config: {num_warps: 2}, candidates: *cached}
    outer_64k: *strips
    outer_128k: *strips
    outer_long: *strips
    transposed_2k: *medium
    transposed_4k: *medium
    transposed_8k: *medium
    transposed_16k: *medium
    transposed_32k: &flat {config: {num_warps: 4}, candidates: *cached}
    transposed_64k: *flat
    transposed_128k: *flat
    transposed_long: *flat
--- # configs/ascend/cross_entropy.yaml
# Nobody has measured these. A core reads a row from any address, so the long classes are alike.
version: 1
backend: ascend
ops:
  cross_entropy:
    short:
      config: {BLOCK: 2048, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [512, 1024]}]
    aligned: &long
      config: {BLOCK: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    skewed: *long
    shifted: *long
  rescale:
    any:
      config: {BLOCK: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
--- # configs/ascend/cumsum.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: ascend
ops:
  cumsum:
    short: &inner
      measure_first: true # a scan along memory compiles to a scalar loop
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 4096, WIDTH: 64, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    outer: *outer
    narrow: *outer
    single: *inner
--- # configs/ascend/default.yaml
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
    rows:
      config: {BLOCK_SIZE: 4096, multibuffer: true}
      native_below: 1048576
      candidates: [{BLOCK_SIZE: [1024, 4096, 8192], multibuffer: [true, false]}]
    lines:
      config: {BLOCK_SIZE: 1024, multibuffer: true}
      native_below: 1048576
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
--- # configs/ascend/indexing.yaml
# Nobody has measured these, and the native_below values are guesses: `opreg tune` replaces both.
version: 1
backend: ascend
ops:
  indexing:
    take_rows: &rows
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 128}
      native_below: 1048576
      candidates: [{TILE_BYTES: [4096, 8192, 16384]}]
    put_rows: *rows
    atomic_rows: *rows
    take_slices: *rows
    take_elements: &elements
      measure_first: true # one transfer for each element
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, BLOCK: 128}
      candidates: [{TILE_BYTES: [512, 2048]}]
    put_elements: *elements
    atomic_elements: *elements
    take_lines: *elements
    put_lines: *elements
    add_lines: *elements
    points: *elements
    slabs: *elements
    slabs_inner: *elements
    sum_table: &sums
      measure_first: true # rows move whole, but their indices are sorted one at a time
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 64, UNROLL: 1}
      native_below: 1048576
      candidates: [{TILE_BYTES: [4096, 8192]}]
    sum_rows: *sums
    sum_elements: *sums
    sum_sparse: *sums
--- # configs/ascend/layers.yaml
# Nobody has measured these. A tile of rows that would overflow a core's buffer is cut down to fit.
version: 1
backend: ascend
ops:
  fused_norm:
    short: &rows
      config: {BLOCK: 4096, WIDTH: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long: *rows
  fused_norm_backward:
    short: &summing
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long: *summing
  glu:
    any: *rows
  rotation:
    plain: &turning
      config: {BLOCK: 2048, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048]}]
    normed: *turning
    summing: *turning
--- # configs/ascend/moe.yaml
# Nobody has measured these. A chip's matrix unit may well beat `moe_decode`, so that waits.
version: 1
backend: ascend
ops:
  moe_route: &router
    any:
      config: {BLOCK: 2048}
      candidates: [{BLOCK: [1024, 2048]}]
  moe_route_backward: *router
  moe_decode:
    any:
      measure_first: true
      config: {ROWS: 16, COLUMNS: 256}
      candidates: [{ROWS: 8, COLUMNS: 512}]
  moe_glu_backward:
    short_rows: &row
      config: {BLOCK: 2048, ROWS: 1}
      candidates: [{BLOCK: [1024, 2048]}]
    long_rows: *row
    unaligned: *row
--- # configs/ascend/norm.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: ascend
ops:
  norm:
    short: &inner
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 4096, WIDTH: 64, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    outer: *outer
    narrow: *outer
--- # configs/ascend/norm_backward.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: ascend
ops:
  norm_backward:
    short: &rows
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long: *rows
--- # configs/ascend/pointwise.yaml
# For any Ascend chip. Nobody has measured these, and the native_below values are guesses:
# `opreg tune` replaces both. TILE_BYTES is the buffer that a tile may take.
version: 1
backend: ascend
ops:
  pointwise:
    strided: &tiles
      config: {TILE_BYTES: 131072}
      native_below: 16777216
      candidates: [{TILE_BYTES: [32768, 65536, 131072]}]
    masked: *tiles
    transposed: *tiles
    transposed_unaligned: *tiles
    # The vendor's own kernels are made for the first two. The last may move element by element.
    dense: &waiting {<<: *tiles, measure_first: true}
    converted: *waiting
    unaligned: *waiting
--- # configs/ascend/reduce.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: ascend
ops:
  reduce:
    short: &inner
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 4096, WIDTH: 256, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    outer: *outer
    narrow: *outer
--- # configs/ascend/row_ops.yaml
# Nobody has measured these. A tile is one row, which is one transfer. Sorting stores element by
# element, so the ops that sort wait for a measurement.
version: 1
backend: ascend
ops:
  moe_sort:
    few_experts:
      measure_first: true
      config: {BLOCK: 128}
      candidates: [{BLOCK: 32}]
    any: {measure_first: true}
  moe_permute: &rows
    short_rows: &row
      config: {BLOCK: 4096, ROWS: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long_rows: *row
    unaligned: *row
  moe_unpermute: *rows
  moe_unpermute_backward: *rows
  take_rows: *rows
  merge_rows:
    short_rows: &runs
      measure_first: true
      config: {BLOCK: 1024, ROWS: 1, UNROLL: 4}
      candidates: [{BLOCK: [512, 1024], CHUNK: [32, 64]}]
    long_rows: *runs
    unaligned: *runs
--- # configs/ascend/simt.yaml
# For the chips that can also run a kernel as threads (SIMT). Nobody has measured these.
version: 1
backend: ascend
device: [Ascend910_95, Ascend950]
ops:
  moe_sum:
    top2: &single {config: {multibuffer: false}} # the vendor's default on these chips
    any_k: *single
    strided: *single
  cat:
    adjacent: *single
    converted: *single
    strided: *single
  gather:
    rows: *single
    lines: *single
    elements:
      config:
        multibuffer: false
        num_warps: 32
        shared_mem_dynamic_size: 122880
        enable_simt_reorder_instruction: false
      candidates:
        - BLOCK_SIZE: [256, 512]
          num_warps: [8, 16, 32]
          shared_mem_dynamic_size: [122880, 221184] # 120 and 216 KiB
          enable_simt_reorder_instruction: [false, true]
--- # configs/ascend/softmax.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: ascend
ops:
  softmax:
    short: &inner
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 4096, WIDTH: 64, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    outer: *outer
    narrow: *outer
--- # configs/ascend/topk.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: ascend
ops:
  topk:
    router: &rows
      config: {BLOCK: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long: *rows
    outer: *rows
--- # configs/cambricon/cross_entropy.yaml
# Nobody has measured these. A core reads a row from any address, so the long classes are alike.
version: 1
backend: cambricon
ops:
  cross_entropy:
    short:
      config: {BLOCK: 2048, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [512, 1024]}]
    aligned: &long
      config: {BLOCK: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    skewed: *long
    shifted: *long
  rescale:
    any:
      config: {BLOCK: 8192}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
--- # configs/cambricon/cumsum.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  cumsum:
    short: &inner
      config: {BLOCK: 8192, WIDTH: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 8192, WIDTH: 64, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    outer: *outer
    narrow: *outer
    single: *inner
--- # configs/cambricon/default.yaml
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
--- # configs/cambricon/indexing.yaml
# Nobody has measured these, and the native_below values are guesses: `opreg tune` replaces both.
version: 1
backend: cambricon
ops:
  indexing:
    take_rows: &rows
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 128}
      native_below: 1048576
      candidates: [{TILE_BYTES: [4096, 8192, 16384]}]
    put_rows: *rows
    atomic_rows: *rows
    take_slices: *rows
    take_elements: &elements
      measure_first: true # one transfer for each element
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, BLOCK: 128}
      candidates: [{TILE_BYTES: [512, 2048]}]
    put_elements: *elements
    atomic_elements: *elements
    take_lines: *elements
    put_lines: *elements
    add_lines: *elements
    points: *elements
    slabs: *elements
    slabs_inner: *elements
    sum_table: &sums
      measure_first: true # rows move whole, but their indices are sorted one at a time
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 64, UNROLL: 1}
      native_below: 1048576
      candidates: [{TILE_BYTES: [4096, 8192]}]
    sum_rows: *sums
    sum_elements: *sums
    sum_sparse: *sums
--- # configs/cambricon/layers.yaml
# Nobody has measured these. A tile of rows that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  fused_norm:
    short: &rows
      config: {BLOCK: 8192, WIDTH: 8192}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    long: *rows
  fused_norm_backward:
    short: &summing
      config: {BLOCK: 8192, WIDTH: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    long: *summing
  glu:
    any: *rows
  rotation:
    plain: &turning
      config: {BLOCK: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096]}]
    normed: *turning
    summing: *turning
--- # configs/cambricon/moe.yaml
# Nobody has measured these. A chip's matrix unit may well beat `moe_decode`, so that waits.
version: 1
backend: cambricon
ops:
  moe_route: &router
    any:
      config: {BLOCK: 2048}
      candidates: [{BLOCK: [1024, 2048]}]
  moe_route_backward: *router
  moe_decode:
    any:
      measure_first: true
      config: {ROWS: 16, COLUMNS: 256}
      candidates: [{ROWS: 8, COLUMNS: 512}]
  moe_glu_backward:
    short_rows: &row
      config: {BLOCK: 2048, ROWS: 1}
      candidates: [{BLOCK: [1024, 2048]}]
    long_rows: *row
    unaligned: *row
--- # configs/cambricon/norm.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  norm:
    short: &inner
      config: {BLOCK: 8192, WIDTH: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 8192, WIDTH: 64, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    outer: *outer
    narrow: *outer
--- # configs/cambricon/norm_backward.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  norm_backward:
    short: &rows
      config: {BLOCK: 8192, WIDTH: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    long: *rows
--- # configs/cambricon/pointwise.yaml
# For any MLU. Nobody has measured these, and the native_below values are guesses:
# `opreg tune` replaces both. TILE_BYTES is the buffer that a tile may take.
version: 1
backend: cambricon
ops:
  pointwise:
    strided: &tiles
      config: {TILE_BYTES: 262144}
      native_below: 16777216
      candidates: [{TILE_BYTES: [65536, 131072, 262144]}]
    masked: *tiles
    transposed: *tiles
    transposed_unaligned: *tiles
    # The vendor's own kernels are made for the first two. The last may move element by element.
    dense: &waiting {<<: *tiles, measure_first: true}
    converted: *waiting
    unaligned: *waiting
--- # configs/cambricon/reduce.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  reduce:
    short: &inner
      config: {BLOCK: 8192, WIDTH: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 8192, WIDTH: 256, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    outer: *outer
    narrow: *outer
--- # configs/cambricon/row_ops.yaml
# Nobody has measured these. A tile is one row, which is one transfer. Sorting stores element by
# element, so the ops that sort wait for a measurement.
version: 1
backend: cambricon
ops:
  moe_sort:
    few_experts:
      measure_first: true
      config: {BLOCK: 128}
      candidates: [{BLOCK: 32}]
    any: {measure_first: true}
  moe_permute: &rows
    short_rows: &row
      config: {BLOCK: 4096, ROWS: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long_rows: *row
    unaligned: *row
  moe_unpermute: *rows
  moe_unpermute_backward: *rows
  take_rows: *rows
  merge_rows:
    short_rows: &runs
      measure_first: true
      config: {BLOCK: 1024, ROWS: 1, UNROLL: 4}
      candidates: [{BLOCK: [512, 1024], CHUNK: [32, 64]}]
    long_rows: *runs
    unaligned: *runs
--- # configs/cambricon/softmax.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  softmax:
    short: &inner
      config: {BLOCK: 8192, WIDTH: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 8192, WIDTH: 64, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    outer: *outer
    narrow: *outer
--- # configs/cambricon/topk.yaml
# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  topk:
    router: &rows
      config: {BLOCK: 8192}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    long: *rows
    outer: *rows
--- # configs/default/cat.yaml
# Starting points for any card, measured on none. BLOCK counts 16-byte units, or elements in the
# flat `unaligned` classes. In the `many` classes, native_below is the size of an average input.
# Elsewhere it is the result that should save about 5 µs, which is what planning a size needs.
version: 1
ops:
  cat:
    aligned: &vectors
      native_below: 4194304
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [256, 512, 1024], num_warps: [4, 8], evict_first: [false, true]}
    converted: *vectors
    many: {<<: *vectors, native_below: 1048576}
    many_strided: {<<: *vectors, native_below: 0}
    many_converted: {<<: *vectors, native_below: 0}
    unaligned: &elements
      native_below: 4194304
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [1024, 2048, 4096], num_warps: [4, 8], evict_first: [false, true]}
    many_unaligned: {<<: *elements, native_below: 0}
    transposed:
      native_below: 2097152
      config: {TILE_BYTES: 16384, TILE_ROWS: 64, num_warps: 8}
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [64, 128], num_warps: [4, 8]}
        - {TILE_BYTES: 32768, TILE_ROWS: [64, 128], num_warps: [8, 16]}
    transposed_unaligned:
      native_below: 2097152
      config: {TILE_BYTES: 8192, TILE_ROWS: 64, num_warps: 4}
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [16, 32, 64], num_warps: [4, 8]}
        - {TILE_BYTES: 32768, TILE_ROWS: [32, 64], num_warps: [8, 16]}
--- # configs/default/cross_entropy.yaml
# Starting points for any card, measured on none. docs/fused.md explains the settings.
version: 1
ops:
  cross_entropy:
    short:
      config: {BLOCK: 1024, num_warps: 2, TASKS_PER_CORE: 16, evict_first: false}
      candidates: [{BLOCK: [256, 1024], num_warps: 1}]
    aligned: &long
      config: {BLOCK: 4096, num_warps: 4, TASKS_PER_CORE: 16, evict_first: false}
      candidates:
        - {BLOCK: [2048, 8192], evict_first: [false, true]}
        - {TASKS_PER_CORE: [4, 64], evict_first: [false, true]}
    skewed: *long
    shifted: *long
  rescale:
    any:
      config: {BLOCK: 8192, num_warps: 8}
      candidates: [{BLOCK: [2048, 4096], num_warps: 4}]
--- # configs/default/cumsum.yaml
# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  cumsum:
    short:
      config: &plain
        BLOCK: 1024
        WIDTH: 1024
        num_warps: 4
        TASKS_PER_CORE: 8
        stages: 1
        evict_first: false
        patience: 0
        registers: 0
        ahead: 0
      native_below: 16777216
      candidates:
        - {BLOCK: [1024, 2048], num_warps: [2, 4]}
    medium:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 16384, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 4194304
      candidates:
        - {BLOCK: [2048, 4096], num_warps: 4, registers: [0, 64]}
    long:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 1048576
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
        - {BLOCK: 8192, num_warps: 8, patience: 64, registers: [64, 128]}
    outer_short:
      config: {<<: *plain, BLOCK: 1024, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8}
      native_below: 16777216
      candidates:
        - {BLOCK: [1024, 2048]}
    outer:
      config: {<<: *plain, BLOCK: 2048, WIDTH: 16, num_warps: 4, TASKS_PER_CORE: 1}
      native_below: 4194304
      candidates:
        - {BLOCK: [2048, 4096], WIDTH: [16, 32], stages: [1, 4]}
    narrow:
      config: {<<: *plain, BLOCK: 256, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8}
      measure_first: true
      native_below: 4194304
      candidates:
        - {BLOCK: [256, 1024]}
    single:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8}
      measure_first: true
      native_below: 1048576
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
--- # configs/default/gather.yaml
# Starting points for any card, measured on none. They stage at most 32 KiB, which every GPU has.
# native_below is the result that should save about 5 µs, which is what planning a size needs.
version: 1
ops:
  gather:
    expanded:
      config: {method: flat, BLOCK: 256, num_warps: 4}
      native_below: 4194304
      candidates: [{BLOCK: [128, 256, 512, 1024], num_warps: [4, 8]}]
    sparse:
      config: {method: flat, BLOCK: 256, num_warps: 4}
      native_below: 4194304
      candidates: [{BLOCK: [128, 256, 512, 1024], num_warps: [4, 8]}]

    inner_2k:
      config: {method: flat, BLOCK: 512, num_warps: 4, STAGED_BYTES: 8192, STRIP: 1}
      native_below: 4194304
      candidates:
        - {method: flat, BLOCK: [512, 1024], num_warps: [4, 8]}
        - {method: staged, STAGED_BYTES: [4096, 8192], BLOCK: 1024, num_warps: 4}
    inner_4k: &inner_short
      config: {method: staged, BLOCK: 1024, num_warps: 4, STAGED_BYTES: 8192, STRIP: 1}
      native_below: 4194304
      candidates:
        - {method: flat, BLOCK: [1024, 2048], num_warps: 8}
        - {method: staged, STAGED_BYTES: [4096, 8192], BLOCK: [1024, 2048], num_warps: [4, 8]}
    inner_8k: *inner_short
    inner_16k: &inner_medium
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
      native_below: 4194304
      candidates:
        - {method: flat, BLOCK: 4096, num_warps: 16}
        - {method: staged, BLOCK: [2048, 4096], num_warps: [8, 16]}
    inner_32k: *inner_medium
    inner_64k: &inner_large
      config: {method: flat, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 1}
      native_below: 4194304
      candidates:
        - {method: flat, BLOCK: [8192, 16384], num_warps: 32}
        - {method: staged, BLOCK: [4096, 8192], num_warps: [16, 32]}
    inner_128k: *inner_large
    inner_long:
      <<: *inner_large
      candidates: [{method: flat, BLOCK: [1024, 4096, 16384], num_warps: [8, 32]}]

    outer_2k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2097152
      candidates: &staged
        - {method: staged, STAGED_BYTES: [16384, 32768], BLOCK: [2048, 4096], num_warps: 8}
        - {method: staged, STAGED_BYTES: [32768, 65536], BLOCK: [4096, 8192], num_warps: 16}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
    outer_4k: &outer_medium
      config: {method: strips, BLOCK: 1024, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_below: 2097152
      candidates: &large
        - {method: staged, STAGED_BYTES: 32768, BLOCK: [2048, 4096], num_warps: 8}
        - {method: staged, STAGED_BYTES: [65536, 131072], BLOCK: [4096, 8192], num_warps: 16}
        - {method: strips, STRIP: [16, 64], BLOCK: 1024, num_warps: 4}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    outer_8k: *outer_medium
    outer_16k: *outer_medium
    outer_32k: &outer_large
      <<: *outer_medium
      candidates: &strips
        - {method: strips, STRIP: [16, 32, 64], BLOCK: [512, 1024], num_warps: 4}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    outer_64k: *outer_large
    outer_128k: *outer_large
    outer_long: *outer_large

    transposed_2k: &transposed_short
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2097152
      candidates: *staged
    transposed_4k: *transposed_short
    transposed_8k: {<<: *transposed_short, candidates: *large}
    transposed_16k: {<<: *transposed_short, candidates: *large}
    transposed_32k: &transposed_large
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2097152
      candidates: *large
    transposed_64k: *transposed_large
    transposed_128k: {<<: *transposed_large, candidates: *strips}
    transposed_long: {<<: *transposed_large, candidates: *strips}
--- # configs/default/indexing.yaml
# Starting points for any card, measured on none. A native_below of 2**40 means always native.
version: 1
ops:
  indexing:
    take_slices: &rows
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true}
      native_below: 8388608
      candidates: [{TILE_BYTES: [4096, 8192], num_warps: [4, 8], evict_first: [false, true]}]
    take_rows: {<<: *rows, native_below: 1099511627776}
    put_rows: *rows
    atomic_rows: *rows

    take_elements:
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 128, num_warps: 16, evict_first: false}
      native_below: 8388608
      candidates: [{TILE_BYTES: [2048, 8192, 16384], num_warps: [8, 16]}]
    put_elements: &elements
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, BLOCK: 128, num_warps: 4, evict_first: true}
      native_below: 1099511627776
      candidates: [{TILE_BYTES: [512, 1024, 2048], num_warps: [4, 8]}]
    points: *elements
    atomic_elements: *elements
    slabs_inner: *elements
    slabs:
      config:
        {TILE_BYTES: 512, ROW_BYTES: 512, BLOCK: 128, num_warps: 4, evict_first: true,
         SLAB_BYTES: 16777216}
      native_below: 8388608
      candidates: [{TILE_BYTES: [512, 1024], SLAB_BYTES: [4194304, 8388608, 16777216]}]

    # Without PTX these run the kernels of the classes above, and read their settings.
    take_lines: &lines
      config:
        {TILE_BYTES: 2048, ROW_BYTES: 2048, BLOCK: 128, num_warps: 8, evict_first: false,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2, TURNS: 1, CELLS: 8192}
      native_below: 1099511627776
      candidates: [{num_warps: [4, 8, 16]}]
    put_lines: *lines
    add_lines: *lines

    sum_table: &sums
      config:
        {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2, TURNS: 1}
      native_below: 16777216
      candidates: [{UNROLL: [1, 2, 4], STRIP_BYTES: [256, 512]}]
    sum_rows: *sums
    sum_elements: &narrow
      config:
        {TILE_BYTES: 512, ROW_BYTES: 512, BLOCK: 128, num_warps: 4, evict_first: true,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2, TURNS: 1}
      native_below: 1099511627776
      candidates: [{TILE_BYTES: [256, 512], UNROLL: [2, 4]}]
    sum_sparse: *narrow
--- # configs/default/layers.yaml
# Starting points for any card, measured on none. docs/fused.md explains the settings.
version: 1
ops:
  fused_norm:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [1024, 2048], num_warps: [2, 4]}
    long:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 8, evict_first: false}
      candidates:
        - {BLOCK: [2048, 4096], num_warps: [4, 8]}
  fused_norm_backward:
    short: &summing
      config: {BLOCK: 2048, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 4, stages: 1, evict_first: false}
      candidates:
        - {TASKS_PER_CORE: [2, 3, 4], stages: [1, 3, 4]}
    long: *summing
  glu:
    any:
      config: {BLOCK: 1024, WIDTH: 256, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [1024, 2048], WIDTH: [256, 1024], num_warps: [4, 8]}
  rotation:
    plain: &turning
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 256, stages: 1, evict_first: false}
      candidates:
        - {BLOCK: [2048, 4096], num_warps: [4, 8]}
    normed: *turning
    summing:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 4, stages: 1, evict_first: false}
      candidates:
        - {TASKS_PER_CORE: [2, 3, 4], stages: [1, 2, 3]}
--- # configs/default/moe.yaml
# Starting points for any card, measured on none. docs/fused.md explains the settings.
version: 1
ops:
  moe_route: &router
    any:
      config: {BLOCK: 1024, num_warps: 4}
      candidates: [{BLOCK: [512, 2048]}, {BLOCK: [512, 1024], num_warps: 1}]
  moe_route_backward: *router
  moe_decode:
    any:
      config: {ROWS: 4, COLUMNS: 512, num_warps: 4}
      candidates: [{ROWS: [4, 8], COLUMNS: 256}, {ROWS: 2, COLUMNS: 256, num_warps: 1}]
  moe_glu_backward:
    short_rows: &tiles
      config: {BLOCK: 512, ROWS: 128, num_warps: 2}
      candidates: [{BLOCK: 1024, num_warps: 4}, {BLOCK: 256, num_warps: 1}]
    long_rows: *tiles
    unaligned: *tiles
--- # configs/default/moe_sum.yaml
# Starting points for any card, measured on none. BLOCK counts 16-byte units, or elements in
# `strided`.
version: 1
ops:
  moe_sum:
    top2: &vectors
      config: {BLOCK: 256, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [128, 256, 512], num_warps: 4, evict_first: [false, true]}
        - {BLOCK: [256, 512, 1024], num_warps: 8, evict_first: [false, true]}
    top4: *vectors
    top8: *vectors
    any_k: *vectors
    routed: *vectors
    strided:
      config: {BLOCK: 1024, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [256, 512, 1024, 2048], num_warps: [4, 8], evict_first: [false, true]}
--- # configs/default/norm.yaml
# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  norm:
    short:
      config: &plain
        BLOCK: 1024
        WIDTH: 1024
        num_warps: 4
        TASKS_PER_CORE: 8
        stages: 1
        evict_first: false
        patience: 0
        registers: 0
        ahead: 0
      native_below: 8388608
      candidates:
        - {BLOCK: [1024, 2048], num_warps: [2, 4]}
    medium:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 16384, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 33554432
      candidates:
        - {BLOCK: [2048, 4096], num_warps: 4, registers: [0, 64]}
    long:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 1048576
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
        - {BLOCK: 8192, num_warps: 8, patience: 64, registers: [64, 128]}
    outer_short:
      config: {<<: *plain, BLOCK: 1024, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8}
      native_below: 4194304
      candidates:
        - {BLOCK: [1024, 2048]}
    outer:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 16, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 4194304
      candidates:
        - {BLOCK: [2048, 4096], WIDTH: [16, 32], stages: [1, 4]}
    narrow:
      config: {<<: *plain, BLOCK: 256, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8}
      measure_first: true
      native_below: 4194304
      candidates:
        - {BLOCK: [256, 1024]}
--- # configs/default/norm_backward.yaml
# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  norm_backward:
    short:
      config: &plain
        BLOCK: 2048
        WIDTH: 8192
        num_warps: 4
        TASKS_PER_CORE: 4
        stages: 1
        evict_first: false
      native_below: 8388608
      candidates:
        - {TASKS_PER_CORE: [2, 3, 4], stages: [1, 3, 4]}
    long:
      config: {<<: *plain, BLOCK: 2048, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 4}
      native_below: 8388608
      candidates:
        - {TASKS_PER_CORE: [2, 3, 4], stages: [1, 3, 4]}
--- # configs/default/pointwise.yaml
# Starting points for any card, measured on none. BLOCK counts 16-byte units of the widest tensor,
# and native_below the bytes of the inputs and the result together.
version: 1
ops:
  pointwise:
    strided: &flat
      config: {BLOCK: 256, num_warps: 4, backwards: false}
      native_below: 33554432
      candidates:
        - {BLOCK: [128, 256, 512], num_warps: 4}
        - {BLOCK: [256, 512, 1024], num_warps: 8}
    converted: *flat
    unaligned: *flat
    # PyTorch's own kernels are vectorised for these calls.
    dense: {<<: *flat, measure_first: true}
    masked:
      config: {BLOCK: 512, num_warps: 8}
      native_below: 33554432
      candidates:
        - {BLOCK: [512, 1024], num_warps: [4, 8]}
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 64, num_warps: 8}
      native_below: 33554432
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [64, 128], num_warps: [4, 8]}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 8}
      native_below: 33554432
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [16, 32], num_warps: [4, 8]}
  # These wait until a plan pays, so they can afford to take smaller calls.
  copy_: &patient
    strided: &smaller {native_below: 16777216}
    converted: *smaller
    unaligned: *smaller
    masked: *smaller
    transposed: *smaller
    transposed_unaligned: *smaller
  add: *patient
  sub: *patient
  mul: *patient
  neg: *patient
  where: *patient
  masked_fill: *patient
--- # configs/default/reduce.yaml
# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  reduce:
    short:
      config: &plain
        BLOCK: 1024
        WIDTH: 512
        num_warps: 4
        TASKS_PER_CORE: 16
        stages: 1
        evict_first: false
      native_below: 16777216
      candidates:
        - {BLOCK: [1024, 2048], WIDTH: [128, 512], evict_first: [false, true]}
    medium:
      config: {<<: *plain, BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 16}
      native_below: 33554432
      candidates:
        - {BLOCK: [1024, 2048], WIDTH: [256, 1024], evict_first: [false, true]}
    long:
      config: {<<: *plain, BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 16}
      native_below: 33554432
      candidates:
        - {TASKS_PER_CORE: [8, 32], evict_first: [false, true]}
        - {BLOCK: 4096, WIDTH: 4096, num_warps: 8, TASKS_PER_CORE: [4, 16], evict_first: [false, true]}
    outer_short:
      config: {<<: *plain, BLOCK: 2048, WIDTH: 512, num_warps: 2, TASKS_PER_CORE: 8}
      native_below: 33554432
      candidates:
        - {evict_first: [false, true]}
        - {BLOCK: 4096, WIDTH: 1024, num_warps: 4, evict_first: [false, true]}
    outer:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 64, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 33554432
      candidates:
        - {BLOCK: [2048, 4096], TASKS_PER_CORE: [8, 16], evict_first: [false, true]}
    narrow:
      config: {<<: *plain, BLOCK: 256, WIDTH: 64, num_warps: 1, TASKS_PER_CORE: 8}
      measure_first: true
      native_below: 4194304
      candidates:
        - {BLOCK: [256, 1024]}
  argmax: &place
    long: {native_below: 393216}
  argmin: *place
--- # configs/default/row_ops.yaml
# Starting points for any card, measured on none. BLOCK counts the elements in a tile.
version: 1
ops:
  moe_sort:
    few_experts:
      config: {BLOCK: 128, num_warps: 4}
      candidates: [{BLOCK: [128, 256], num_warps: 8}, {BLOCK: 64, num_warps: 2}]
    any:
      config: {BLOCK: 128, num_warps: 4}
      candidates: [{BLOCK: 32, num_warps: 1}]
  moe_permute: &rows
    short_rows: &tiles
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: 4}, {BLOCK: 512}]
    long_rows: *tiles
    unaligned:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
      candidates: [{BLOCK: [512, 2048]}]
  moe_unpermute: *rows
  moe_unpermute_backward: *rows
  take_rows: *rows
  merge_rows:
    short_rows: &runs
      config: {BLOCK: 1024, ROWS: 64, CHUNK: 16, UNROLL: 4, num_warps: 4}
      candidates: [{CHUNK: 32, UNROLL: 8}, {BLOCK: 2048}]
    long_rows: *runs
    unaligned:
      config: {BLOCK: 512, ROWS: 32, CHUNK: 16, UNROLL: 4, num_warps: 4}
      candidates: [{BLOCK: 1024}]
--- # configs/default/softmax.yaml
# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  softmax:
    short:
      config: &plain
        BLOCK: 1024
        WIDTH: 1024
        num_warps: 4
        TASKS_PER_CORE: 8
        stages: 1
        evict_first: false
        patience: 0
        registers: 0
        ahead: 0
      native_below: 33554432
      candidates:
        - {BLOCK: [1024, 2048], num_warps: [2, 4]}
    medium:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 16384, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 16777216
      candidates:
        - {BLOCK: [2048, 4096], num_warps: 4, registers: [0, 64]}
    long:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 1048576
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
        - {BLOCK: 8192, num_warps: 8, patience: 64, registers: [64, 128]}
    outer_short:
      config: {<<: *plain, BLOCK: 1024, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8}
      native_below: 8388608
      candidates:
        - {BLOCK: [1024, 2048]}
    outer:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 32, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 4194304
      candidates:
        - {BLOCK: [2048, 4096], WIDTH: [16, 32], stages: [1, 4]}
        - {BLOCK: 8192, TASKS_PER_CORE: 2, stages: 3, evict_first: true}
        - {BLOCK: 16384, num_warps: 8, TASKS_PER_CORE: 1, stages: 3, evict_first: true}
    narrow:
      config: {<<: *plain, BLOCK: 256, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8}
      measure_first: true
      native_below: 4194304
      candidates:
        - {BLOCK: [256, 1024]}
--- # configs/default/topk.yaml
# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  topk:
    router:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      native_below: 524288
      candidates:
        - {BLOCK: [1024, 2048], num_warps: 4}
        - {BLOCK: 512, num_warps: 1}
    long:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      native_below: 61440
      candidates:
        - {BLOCK: [2048, 4096], evict_first: [false, true]}
    outer:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      measure_first: true
      native_below: 1048576
      candidates:
        - {BLOCK: 1024, num_warps: [1, 4]}
--- # configs/nvidia/h100-cross_entropy.yaml
# From sweeps of each class's configs over 128 to 32,768 rows of 1,000 to 262,144 classes.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  cross_entropy:
    short:
      config: {BLOCK: 1024, num_warps: 1}
    aligned: &long
      config: {BLOCK: 8192, num_warps: 8, TASKS_PER_CORE: 32, evict_first: true}
    skewed: *long
    shifted:
      config: {BLOCK: 4096, num_warps: 4}
  cross_entropy_backward:
    aligned: &blocks
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
    skewed: *blocks
  rescale:
    any:
      config: {BLOCK: 16384, num_warps: 8}
--- # configs/nvidia/h100-cumsum.yaml
# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. `narrow` was not timed, and `outer_short` has softmax's config, untimed.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  cumsum:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 16777216
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4}
      native_below: 4194304
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64}
      native_below: 65536
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 16777216
    outer:
      config: {BLOCK: 2048, WIDTH: 16, num_warps: 4, TASKS_PER_CORE: 1, stages: 4}
      native_below: 4194304
    narrow:
      native_below: 4611686018427387904
    single: # PyTorch was faster at both sizes tried
      native_below: 4611686018427387904
--- # configs/nvidia/h100-indexing.yaml
# From a sweep of each class's configs over the benchmark cases, and of sizes against PyTorch.
# `CELLS` and `TURNS` were also swept on other shapes.
# A size is taken where about 5 µs are saved. A native_below of 2**40 means always native.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  indexing:
    take_slices: &rows
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, num_warps: 4, evict_first: true}
      native_below: 8388608
    take_rows: {<<: *rows, native_below: 100663296}
    put_rows: *rows
    atomic_rows: {<<: *rows, native_below: 4194304}

    take_lines: &lines {config: {num_warps: 8, CELLS: 32768}, native_below: 4194304}
    put_lines: *lines
    add_lines: *lines

    take_elements:
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, num_warps: 16, evict_first: false}
      native_below: 8388608
    put_elements: &elements
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, num_warps: 4, evict_first: true}
      native_below: 8388608
    slabs:
      config: {TILE_BYTES: 512, ROW_BYTES: 512, num_warps: 4, SLAB_BYTES: 16777216}
      native_below: 8388608
    atomic_elements: &slower {<<: *elements, native_below: 1099511627776}
    slabs_inner: *slower
    points: *slower # not timed: it makes a pass for each index, and PyTorch makes one in all

    sum_table: &sums
      config: {TILE_BYTES: 4096, num_warps: 4, STRIP_BYTES: 512, WINDOW: 64, UNROLL: 4, TURNS: 2}
      native_below: 5242880
    sum_rows: *sums
    sum_elements:
      config: &narrow {TILE_BYTES: 512, num_warps: 4, UNROLL: 2}
      native_below: 32768
      native_above: 4194304
    sum_sparse: {config: *narrow, native_below: 1099511627776}

  # The same kernels meet a different one of PyTorch's in each op.
  embedding_dense_backward:
    sum_table: &gradient {config: {UNROLL: 2}, native_below: 2097152}
    sum_rows: *gradient
  index_put:
    sum_table: &sorted_natively {native_below: 65536}
    sum_rows: *sorted_natively
  scatter_add:
    sum_table: &packed_natively {native_below: 20971520}
    sum_rows: *packed_natively

  # These never sum, and the gate hands back only what is under all of an op's thresholds.
  index: &never_sums
    sum_elements: {native_below: 1099511627776}
  index_select: *never_sums
  index_copy: *never_sums
  scatter: *never_sums
--- # configs/nvidia/h100-layers.yaml
# From sweeps of each class's configs over the benchmark cases.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  fused_norm:
    short:
      config: {BLOCK: 2048, num_warps: 2}
    long:
      config: {BLOCK: 4096, num_warps: 8}
  fused_norm_backward:
    short:
      config: {BLOCK: 2048, num_warps: 2, TASKS_PER_CORE: 4, stages: 3}
    long:
      config: {BLOCK: 8192, num_warps: 8, TASKS_PER_CORE: 1, stages: 4}
  glu:
    any:
      config: {BLOCK: 1024, WIDTH: 256, num_warps: 4}
  rotation:
    plain:
      config: {BLOCK: 4096, num_warps: 4, TASKS_PER_CORE: 256}
    normed:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 256}
    summing:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 3, stages: 3}
--- # configs/nvidia/h100-moe.yaml
# The best of a sweep over the benchmarks' shapes.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  moe_route:
    any:
      config: {BLOCK: 1024, num_warps: 2}
  moe_route_backward:
    any:
      config: {BLOCK: 1024, num_warps: 1}
  moe_decode:
    any:
      config: {ROWS: 2, COLUMNS: 256, num_warps: 1}
  moe_glu_backward:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
    long_rows:
      config: {BLOCK: 256, ROWS: 128, num_warps: 1}
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 2}
--- # configs/nvidia/h100-norm.yaml
# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. `medium` and `outer` were also swept on other shapes. `narrow` was not timed, and
# `outer_short` has softmax's config, untimed.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  norm:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 8388608
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, registers: 64, ahead: 3145728}
      native_below: 33554432
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64, ahead: 2097152}
      native_below: 1048576
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 4194304
    outer:
      config: {BLOCK: 4096, WIDTH: 16, num_warps: 2, registers: 128, ahead: 4194304}
      native_below: 4194304
    narrow:
      native_below: 4611686018427387904
  # Its three sums take long enough that rows over 8,192 do better in several programs.
  layer_norm:
    medium:
      config: {WIDTH: 8192, patience: 64}
--- # configs/nvidia/h100-norm_backward.yaml
# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  norm_backward:
    short:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 3, stages: 3}
      native_below: 8388608
    long:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 2, stages: 4}
      native_below: 8388608
--- # configs/nvidia/h100-pointwise.yaml
# From a sweep of configs over the benchmark cases, and for `backwards` over two whole models.
# The sizes below which calls go native are the defaults.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  pointwise:
    dense:
      config: {BLOCK: 128, num_warps: 4, backwards: false}
      native_below: 1099511627776 # PyTorch was ahead, or within 1%, in every case
    converted:
      config: {BLOCK: 256, num_warps: 4, backwards: true}
    strided:
      config: {BLOCK: 256, num_warps: 4, backwards: false}
    unaligned:
      config: {BLOCK: 128, num_warps: 4, backwards: false}
    masked:
      config: {BLOCK: 512, num_warps: 8}
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 8}
--- # configs/nvidia/h100-reduce.yaml
# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. `medium` and `outer` were also swept on other shapes, and `narrow` was not timed.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  reduce:
    short:
      config: {BLOCK: 1024, WIDTH: 512, num_warps: 4, evict_first: true}
      native_below: 33554432
    medium:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, evict_first: true}
      native_below: 33554432
    long:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 32, evict_first: true}
      native_below: 33554432
    outer_short:
      config: {BLOCK: 2048, WIDTH: 512, num_warps: 2, evict_first: true}
      native_below: 33554432
    outer:
      config: {BLOCK: 2048, WIDTH: 64, num_warps: 8, TASKS_PER_CORE: 4, evict_first: true}
      native_below: 33554432
    narrow:
      native_below: 4611686018427387904
  # Comparing costs more at the end of a row than adding does, so these take more steps along it.
  amax: &extreme
    medium:
      config: {BLOCK: 1024, WIDTH: 512, num_warps: 2}
  amin: *extreme
  argmax: &place
    medium:
      config: {BLOCK: 1024, WIDTH: 256, num_warps: 4}
    outer:
      config: {BLOCK: 4096, num_warps: 4, TASKS_PER_CORE: 8}
    long:
      config: {TASKS_PER_CORE: 8}
      native_below: 393216
  argmin: *place
--- # configs/nvidia/h100-row_ops.yaml
# Written by `opreg tune`.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  merge_rows:
    short_rows:
      config: {BLOCK: 1024, ROWS: 64, CHUNK: 16, UNROLL: 4, num_warps: 4}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 1024, ROWS: 64, CHUNK: 32, UNROLL: 8, num_warps: 4}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 512, ROWS: 32, CHUNK: 16, UNROLL: 4, num_warps: 4}
      native_below: 0
      native_above: null
  moe_permute:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
  moe_sort:
    few_experts: # from a sweep by hand
      config: {BLOCK: 128, num_warps: 4}
      native_below: 0
      native_above: null
    any:
      config: {BLOCK: 128, num_warps: 4}
      native_below: 0
      native_above: null
  moe_unpermute:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
  moe_unpermute_backward:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
  take_rows:
    short_rows:
      config: {BLOCK: 4096, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
--- # configs/nvidia/h100-softmax.yaml
# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. All but `short` were also swept on other shapes, and `narrow` was not timed.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  softmax:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 33554432
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, ahead: 3145728}
      native_below: 16777216
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64, ahead: 2097152}
      native_below: 393216
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 8388608
    outer:
      config: {BLOCK: 4096, WIDTH: 32, num_warps: 4}
      native_below: 4194304
    narrow:
      native_below: 4611686018427387904
  # These hold two tensors, and gain nothing from prefetching.
  softmax_backward: &backward
    medium:
      config: {ahead: 0}
    long:
      config: {registers: 96, ahead: 0}
      native_below: 4194304
  log_softmax_backward: *backward
--- # configs/nvidia/h100-topk.yaml
# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  topk:
    router:
      config: {BLOCK: 2048, num_warps: 4, evict_first: true}
      native_below: 524288
    long:
      config: {BLOCK: 2048, num_warps: 4, evict_first: true}
      native_below: 61440
    outer:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      native_below: 1048576
--- # configs/nvidia/h100.yaml
# Written by `opreg tune`. Where native_below is left out, the default's estimate holds.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  cat:
    aligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: false}
      native_above: null
    unaligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
      native_above: null
    converted:
      config: {BLOCK: 512, num_warps: 8, evict_first: false}
      native_above: null
    many:
      config: {BLOCK: 1024, num_warps: 8, evict_first: false}
      native_below: 0
      native_above: 442368
    many_strided:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      native_below: 0
      native_above: null
    many_unaligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
      native_below: 0
      native_above: null
    many_converted:
      config: {BLOCK: 256, num_warps: 4, evict_first: true}
      native_below: 0
      native_above: null
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}
      native_above: null
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 4}
      native_above: null
  gather:
    expanded:
      config: {method: flat, BLOCK: 512, num_warps: 8}
      native_above: null
    sparse:
      config: {method: flat, BLOCK: 256, num_warps: 8}
      native_above: null
    inner_2k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 8192, STRIP: 1}
      native_above: null
    inner_4k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 4096, STRIP: 1}
      native_above: null
    inner_8k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 8192, STRIP: 1}
      native_above: null
    inner_16k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
      native_above: null
    inner_32k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
      native_above: null
    inner_64k:
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 32768, STRIP: 1}
      native_above: null
    inner_128k:
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 32768, STRIP: 1}
      native_above: null
    outer_2k:
      config: {method: staged, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    outer_4k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    outer_8k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    outer_16k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    outer_32k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 32}
      native_above: null
    outer_64k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_above: null
    outer_128k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_above: null
    transposed_2k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 16}
      native_above: null
    transposed_4k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 16}
      native_above: null
    transposed_8k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    transposed_16k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    transposed_32k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    transposed_64k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    transposed_128k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    inner_long:
      config: {method: flat, BLOCK: 16384, num_warps: 8, STAGED_BYTES: 32768, STRIP: 1}
      native_above: null
    outer_long:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_below: 8192100
      native_above: null
    transposed_long:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 8192100
      native_above: null
  moe_sum:
    top2:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      native_below: 0
      native_above: null
    top4:
      config: {BLOCK: 256, num_warps: 8, evict_first: true}
      native_below: 0
      native_above: null
    top8:
      config: {BLOCK: 256, num_warps: 8, evict_first: true}
      native_below: 0
      native_above: null
    any_k:
      config: {BLOCK: 128, num_warps: 4, evict_first: true}
      native_below: 0
      native_above: null
    strided:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
      native_below: 0
      native_above: null
    routed:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      native_below: 0
      native_above: null
--- # configs/portable/cross_entropy.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  cross_entropy:
    short: {config: {BLOCK: 2048, TASKS_PER_CORE: 1}}
    aligned: &long {config: {BLOCK: 32768, TASKS_PER_CORE: 1}}
    skewed: *long
    shifted: *long
  rescale:
    any: {config: {BLOCK: 131072}}
--- # configs/portable/cumsum.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  cumsum:
    short: &inner
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4, patience: 1}
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 16384, WIDTH: 256, TASKS_PER_CORE: 4, patience: 1}
    outer: *outer
    narrow: *outer
    single: *inner
--- # configs/portable/indexing.yaml
# The interpreter spends milliseconds on a task whatever its size, so tiles are large. Not measured.
version: 1
backend: portable
ops:
  indexing:
    take_rows: &large {config: {TILE_BYTES: 65536, ROW_BYTES: 16384, BLOCK: 1024}}
    take_slices: *large
    take_elements: *large
    put_rows: *large
    put_elements: *large
    atomic_rows: *large
    atomic_elements: *large
    take_lines: *large
    put_lines: *large
    add_lines: *large
    points: *large
    slabs: *large
    slabs_inner: *large
    sum_table: &sums
      config: {TILE_BYTES: 65536, ROW_BYTES: 16384, STRIP_BYTES: 4096, BLOCK: 1024, UNROLL: 1}
    sum_rows: *sums
    sum_elements: &narrow {config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 1024, UNROLL: 1}}
    sum_sparse: *narrow
--- # configs/portable/interpreter.yaml
# The interpreter spends milliseconds on a program whatever its size, so blocks are large.
# Not measured.
version: 1
backend: portable
ops:
  moe_sum:
    top2: &vectors {config: {BLOCK: 4096}}
    top4: *vectors
    top8: *vectors
    any_k: *vectors
    routed: *vectors
    strided: &elements {config: {BLOCK: 16384}}
  cat:
    aligned: *vectors
    converted: *vectors
    many: *vectors
    many_strided: *vectors
    many_converted: *vectors
    unaligned: *elements
    many_unaligned: *elements
    transposed: &tiles {config: {TILE_BYTES: 65536, TILE_ROWS: 128}}
    transposed_unaligned: *tiles
  gather:
    expanded: *vectors
    sparse: *elements
    inner_2k: *elements
    inner_4k: *elements
    inner_8k: *elements
    inner_16k: *elements
    inner_32k: *elements
    inner_64k: *elements
    inner_128k: *elements
    inner_long: *elements
    outer_2k: *elements
    outer_4k: *elements
    outer_8k: *elements
    outer_16k: *elements
    outer_32k: *elements
    outer_64k: *elements
    outer_128k: *elements
    outer_long: *elements
    transposed_2k: *elements
    transposed_4k: *elements
    transposed_8k: *elements
    transposed_16k: *elements
    transposed_32k: *elements
    transposed_64k: *elements
    transposed_128k: *elements
    transposed_long: *elements
--- # configs/portable/layers.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  fused_norm:
    short: &rows
      config: {BLOCK: 16384, WIDTH: 16384}
    long: *rows
  fused_norm_backward:
    short: &summing
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 1}
    long: *summing
  glu:
    any: *rows
  rotation:
    plain: &turning
      config: {BLOCK: 16384, TASKS_PER_CORE: 1}
    normed: *turning
    summing: *turning
--- # configs/portable/moe.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  moe_route: &router
    any: {config: {BLOCK: 16384}}
  moe_route_backward: *router
  moe_decode:
    any: {config: {ROWS: 128, COLUMNS: 256}}
  moe_glu_backward:
    short_rows: &tiles {config: {BLOCK: 131072, ROWS: 128}}
    long_rows: *tiles
    unaligned: *tiles
--- # configs/portable/norm.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  norm:
    short: &inner
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4, patience: 1}
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 16384, WIDTH: 256, TASKS_PER_CORE: 4, patience: 1}
    outer: *outer
    narrow: *outer
--- # configs/portable/norm_backward.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  norm_backward:
    short: &rows
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4}
    long: *rows
--- # configs/portable/pointwise.yaml
# The interpreter spends milliseconds on a program whatever its size, so blocks are large.
# Not measured.
version: 1
backend: portable
ops:
  pointwise:
    dense: &flat {config: {BLOCK: 4096}}
    converted: {config: {BLOCK: 4096, backwards: true}}
    strided: *flat
    masked: *flat
    unaligned: *flat
    transposed: &tiles {config: {TILE_BYTES: 65536, TILE_ROWS: 128}}
    transposed_unaligned: *tiles
--- # configs/portable/reduce.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  reduce:
    short: &inner
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4}
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 16384, WIDTH: 256, TASKS_PER_CORE: 4}
    outer: *outer
    narrow: *outer
--- # configs/portable/row_ops.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  moe_sort:
    few_experts: {config: {BLOCK: 64}}
  moe_permute: &rows
    short_rows: &tiles {config: {BLOCK: 131072, ROWS: 128}}
    long_rows: *tiles
    unaligned: *tiles
  moe_unpermute: *rows
  moe_unpermute_backward: *rows
  take_rows: *rows
  merge_rows: *rows
--- # configs/portable/softmax.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  softmax:
    short: &inner
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4, patience: 1}
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 16384, WIDTH: 256, TASKS_PER_CORE: 4, patience: 1}
    outer: *outer
    narrow: *outer
--- # configs/portable/topk.yaml
# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  topk:
    router: &rows
      config: {BLOCK: 16384}
    long: *rows
    outer: *rows
--- # examples/plugin/opreg_acme/configs/default.yaml
version: 1
backend: acme
ops:
  moe_sum:
    top2:
      config: {BLOCK: 64}
--- # docs/configs.yaml
version: 1
backend: nvidia                 # optional: other back ends skip the file
device: H100                    # optional: a part of the card's name, or a list of them
measured: {triton: 3.6.0}       # optional: without it the file counts as unmeasured
ops:
  cat:
    aligned:                    # a shape class
      config: {BLOCK: 512, num_warps: 4}
      native_below: 65536       # hand smaller calls back to PyTorch...
      native_above: null        # ...and larger ones
      measure_first: false      # true: go native until forced, or until a measured file has the class
      candidates:               # for tuning; each line stands for all its combinations
        - {BLOCK: [256, 512], num_warps: [4, 8]}
