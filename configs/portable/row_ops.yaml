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
