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
