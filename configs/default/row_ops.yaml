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
