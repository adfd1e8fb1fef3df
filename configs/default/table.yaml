# For any card, measured on none. BLOCK counts the elements in a tile.
version: 2
ops:
  take_rows:
    "*": {config: {BLOCK: 1024, ROWS: 128}}
    short_rows: &short_rows
      config: {num_warps: 2}
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: 4}, {BLOCK: 512}]
    long_rows: *short_rows
    unaligned:
      config: {num_warps: 4}
      candidates: [{BLOCK: [512, 2048]}]
  merge_rows:
    "*": {config: {CHUNK: 16, UNROLL: 4, num_warps: 4}}
    short_rows: &merge_rows_short_rows
      config: {BLOCK: 1024, ROWS: 64}
      candidates: [{CHUNK: 32, UNROLL: 8}, {BLOCK: 2048}]
    long_rows: *merge_rows_short_rows
    unaligned:
      config: {BLOCK: 512, ROWS: 32}
      candidates: [{BLOCK: 1024}]
