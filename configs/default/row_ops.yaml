# Starting points for any card, measured on none. BLOCK counts the elements in a tile.
version: 1
ops:
  moe_sort:
    any:
      config: {BLOCK: 128, num_warps: 4}
      candidates: [{BLOCK: 32, num_warps: 1}]
  moe_permute: &rows
    short_rows: &tiles
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
      candidates:
        - {BLOCK: [512, 1024], num_warps: 2}
        - {BLOCK: [1024, 2048, 4096], num_warps: 4}
        - {BLOCK: [2048, 4096, 8192], num_warps: 8}
    long_rows: *tiles
    unaligned:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
      candidates: [{BLOCK: [512, 1024, 2048], num_warps: [4, 8]}]
  moe_unpermute: *rows
  moe_unpermute_backward: *rows
  take_rows: *rows
  merge_rows:
    short_rows: &runs
      config: {BLOCK: 1024, ROWS: 64, CHUNK: 32, UNROLL: 8, num_warps: 4}
      candidates:
        - {BLOCK: [1024, 2048], CHUNK: [16, 32], UNROLL: [4, 8]}
        - {BLOCK: [256, 512], CHUNK: [16, 32], UNROLL: [4, 8], num_warps: 1}
    long_rows: *runs
    unaligned:
      config: {BLOCK: 512, ROWS: 32, CHUNK: 32, UNROLL: 4, num_warps: 4}
      candidates: [{BLOCK: [256, 512, 1024]}]
