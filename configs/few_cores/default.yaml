# For chips whose few cores manage their own buffer. Nobody has measured these, and the thresholds
# are guesses: `opreg tune` replaces both. Sizes are for a buffer of 192 KiB and scale with the
# chip's. A tile that would still overflow is cut down. An op not listed runs on its defaults.
version: 2
ops:
  # A core reads a row from any address, so the long classes are alike.
  cross_entropy:
    "*":
      config: {BLOCK: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    short:
      config: {BLOCK: 2048}
      candidates: [{BLOCK: [512, 1024]}]
  rescale:
    any:
      config: {BLOCK: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
  cumsum:
    "*":
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    outer_short: {config: {WIDTH: 64}}
    outer: {config: {WIDTH: 64}}
    narrow: {config: {WIDTH: 64}}
  # The classes that are native here make one transfer for each element. The `sum` ones move whole
  # rows, but sort their indices one at a time.
  indexing:
    "*":
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, BLOCK: 128}
      candidates: [{TILE_BYTES: [512, 2048]}]
    take_rows: &take_rows
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192}
      native_below: 1 MiB
      candidates: [{TILE_BYTES: [4096, 8192, 16384]}]
    put_rows: *take_rows
    atomic_rows: *take_rows
    take_slices: *take_rows
    take_elements: {use: native}
    put_elements: {use: native}
    atomic_elements: {use: native}
    take_lines: {use: native}
    put_lines: {use: native}
    add_lines: {use: native}
    points: {use: native}
    slabs: {use: native}
    slabs_inner: {use: native}
    sum_table: &sum_table
      use: native
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 64, UNROLL: 1}
      native_below: 1 MiB
      candidates: [{TILE_BYTES: [4096, 8192]}]
    sum_rows: *sum_table
    sum_narrow: *sum_table
    sum_elements: *sum_table
    sum_sparse: *sum_table
  fused_norm:
    "*":
      config: {BLOCK: 4096, WIDTH: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
  fused_norm_backward: &fused_norm_backward
    "*":
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
  glu:
    any:
      config: {BLOCK: 4096, WIDTH: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
  rotation:
    "*":
      config: {BLOCK: 2048, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048]}]
  moe_route: &moe_route
    any:
      config: {BLOCK: 2048}
      candidates: [{BLOCK: [1024, 2048]}]
  moe_route_backward: *moe_route
  # A chip's matrix unit may well beat this.
  moe_decode:
    any:
      use: native
      config: {ROWS: 16, COLUMNS: 256}
      candidates: [{ROWS: 8, COLUMNS: 512}]
  moe_glu_backward:
    "*":
      config: {BLOCK: 2048, ROWS: 1}
      candidates: [{BLOCK: [1024, 2048]}]
  # Here and in gather and cat, BLOCK counts elements, and such chips use no other classes.
  moe_sum:
    top2: &top2
      config: {BLOCK: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    any_k: *top2
    strided: *top2
    routed: *top2
  gather:
    expanded:
      config: {BLOCK: 4096}
      native_below: 1 MiB
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    # One transfer for each element.
    sparse:
      use: native
      config: {BLOCK: 512}
      candidates: [{BLOCK: [128, 256, 512]}]
  # Each call uploads a table, so small ones go native. The size is that of an average input.
  cat:
    aligned: &aligned
      config: {BLOCK: 16384}
      native_below: 1 MiB
      candidates: [{BLOCK: [4096, 8192, 16384]}]
    converted: *aligned
    unaligned: *aligned
  norm: &norm
    "*":
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    outer_short: {config: {WIDTH: 64}}
    outer: {config: {WIDTH: 64}}
    narrow: {config: {WIDTH: 64}}
  norm_backward: *fused_norm_backward
  # TILE_BYTES is the buffer that a tile may take. The vendor's own kernels are made for `dense` and
  # `converted`, and `unaligned` may move element by element.
  pointwise:
    "*":
      config: {TILE_BYTES: 131072}
      native_below: 16 MiB
      candidates: [{TILE_BYTES: [32768, 65536, 131072]}]
    dense: {use: native}
    converted: {use: native}
    unaligned: {use: native}
  reduce:
    "*":
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    outer_short: {config: {WIDTH: 256}}
    outer: {config: {WIDTH: 256}}
    narrow: {config: {WIDTH: 256}}
  # Sorting stores element by element, here and in merge_rows.
  moe_sort:
    "*": {use: native}
    few_experts:
      config: {BLOCK: 128}
      candidates: [{BLOCK: 32}]
  # A tile is one row, which is one transfer.
  moe_permute: &moe_permute
    "*":
      config: {BLOCK: 4096, ROWS: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
  moe_unpermute: *moe_permute
  moe_unpermute_backward: *moe_permute
  take_rows: *moe_permute
  merge_rows:
    "*":
      use: native
      config: {BLOCK: 1024, ROWS: 1, UNROLL: 4}
      candidates: [{BLOCK: [512, 1024], CHUNK: [32, 64]}]
  softmax: *norm
  topk:
    "*":
      config: {BLOCK: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
  # The vendors' own attention is fused, and nobody has raced it.
  sdpa: {"*": {use: native}}
  sdpa_backward: {"*": {use: native}}
  adam: &lists
    any: {config: {BLOCK: 2048, STEPS: 16}}
  clipping: *lists
  matmul: &products
    "*":
      config: {COLUMNS: 128, DEPTH: 128}
      candidates: [{DEPTH: 64}]
  grouped_mm: *products
