# Nobody has measured these. A tile is one row, which is one transfer. Sorting stores element by
# element, so the ops that sort wait for a measurement.
version: 1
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
