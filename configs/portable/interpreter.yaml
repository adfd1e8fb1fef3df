# The interpreter spends milliseconds on a program whatever its size, so blocks are large.
# An op that is not listed runs on its defaults.
version: 2
backend: portable
ops:
  cross_entropy:
    "*": {config: {BLOCK: 32768, TASKS_PER_CORE: 1}}
    short: {config: {BLOCK: 2048}}
  rescale:
    any: {config: {BLOCK: 131072}}
  cumsum:
    "*": {config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4, patience: 1}}
    outer_short: {config: {WIDTH: 256}}
    outer: {config: {WIDTH: 256}}
    narrow: {config: {WIDTH: 256}}
  indexing:
    "*": {config: {TILE_BYTES: 65536, ROW_BYTES: 16384, BLOCK: 1024}}
    sum_table: &sum_table {config: {STRIP_BYTES: 4096, UNROLL: 1}}
    sum_rows: *sum_table
    sum_narrow: *sum_table
    sum_elements: &sum_elements {config: {TILE_BYTES: 8192, ROW_BYTES: 8192, UNROLL: 1}}
    sum_sparse: *sum_elements
  moe_sum:
    "*": {config: {BLOCK: 4096}}
    strided: {config: {BLOCK: 16384}}
  cat:
    aligned: {config: {BLOCK: 4096}}
    converted: {config: {BLOCK: 4096}}
    many: {config: {BLOCK: 4096}}
    many_strided: {config: {BLOCK: 4096}}
    many_converted: {config: {BLOCK: 4096}}
    unaligned: {config: {BLOCK: 16384}}
    many_unaligned: {config: {BLOCK: 16384}}
    transposed: &transposed {config: {TILE_BYTES: 65536, TILE_ROWS: 128}}
    transposed_unaligned: *transposed
  gather:
    "*": {config: {BLOCK: 16384}}
    expanded: {config: {BLOCK: 4096}}
  fused_norm:
    "*": {config: {BLOCK: 16384, WIDTH: 16384}}
  fused_norm_backward:
    "*": {config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 1}}
  glu:
    any: {config: {BLOCK: 16384, WIDTH: 16384}}
  rotation:
    "*": {config: {BLOCK: 16384, TASKS_PER_CORE: 1}}
  moe_route: &moe_route
    any: {config: {BLOCK: 16384}}
  moe_route_backward: *moe_route
  moe_decode:
    any: {config: {ROWS: 128, COLUMNS: 256}}
  moe_glu_backward: &rows
    "*": {config: {BLOCK: 131072, ROWS: 128}}
  norm: &norm
    "*": {config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4, patience: 1}}
    outer_short: {config: {WIDTH: 256}}
    outer: {config: {WIDTH: 256}}
    narrow: {config: {WIDTH: 256}}
  norm_backward:
    "*": {config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4}}
  pointwise:
    dense: {config: {BLOCK: 4096}}
    converted: {config: {BLOCK: 4096, backwards: true}}
    strided: {config: {BLOCK: 4096}}
    masked: {config: {BLOCK: 4096}}
    unaligned: {config: {BLOCK: 4096}}
    transposed: &tiles {config: {TILE_BYTES: 65536, TILE_ROWS: 128}}
    transposed_unaligned: *tiles
  reduce:
    "*": {config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4}}
    outer_short: {config: {WIDTH: 256}}
    outer: {config: {WIDTH: 256}}
    narrow: {config: {WIDTH: 256}}
  moe_sort:
    few_experts: {config: {BLOCK: 64}}
  moe_permute: *rows
  moe_unpermute: *rows
  moe_unpermute_backward: *rows
  take_rows: *rows
  merge_rows: *rows
  softmax: *norm
  topk:
    "*": {config: {BLOCK: 16384}}
  matmul: &products
    "*": {config: {ROWS: 64, COLUMNS: 128, DEPTH: 128}}
  grouped_mm: *products
  sort:
    any: {config: {BLOCK: 512}}
  thin_linear: &thin
    "*": {config: {COLUMNS: 64, DEPTH: 256, SPLIT: 2}}
  routed_experts: *thin
