# Nobody has measured these, and the native_below values are guesses: `opreg tune` replaces both.
version: 1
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
