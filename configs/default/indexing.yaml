# Starting points for any card, measured on none.
version: 1
ops:
  indexing:
    take_rows: &rows
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, num_warps: 4, BLOCK: 128, evict_first: false}
      native_below: 1048576
      candidates: [{TILE_BYTES: [2048, 4096, 8192], num_warps: [4, 8]}]
    take_slices: *rows
    put_rows: *rows
    atomic_rows: *rows
    take_elements: &elements
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, num_warps: 4, BLOCK: 128, evict_first: true}
      native_below: 1048576
      candidates: [{TILE_BYTES: [1024, 2048, 4096], ROW_BYTES: [128, 4096], num_warps: [4, 8]}]
    put_elements: *elements
    take_lines: &lines
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, num_warps: 8, BLOCK: 128, evict_first: false}
      native_below: 1048576
      candidates: [{num_warps: [4, 8, 16]}]
    put_lines: *lines
    add_lines:
      <<: *lines
      config:
        {TILE_BYTES: 2048, ROW_BYTES: 2048, num_warps: 8, BLOCK: 128, evict_first: false,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2}
    atomic_elements: *elements
    slabs:
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, num_warps: 4, BLOCK: 128, evict_first: true, SLAB_BYTES: 16777216}
      native_below: 1048576
      candidates: [{TILE_BYTES: [2048, 4096], SLAB_BYTES: [4194304, 8388608, 16777216]}]
    sum_table: &sums
      config:
        {TILE_BYTES: 4096, ROW_BYTES: 4096, num_warps: 4, BLOCK: 128, evict_first: true,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2}
      native_below: 1048576
      candidates: [{TILE_BYTES: [2048, 4096], num_warps: [2, 4], UNROLL: [1, 2, 4]}]
    sum_rows: *sums
    sum_elements: &narrow
      config:
        {TILE_BYTES: 512, ROW_BYTES: 512, num_warps: 4, BLOCK: 128, evict_first: true,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2}
      native_below: 1048576
      candidates: [{TILE_BYTES: [256, 512, 1024], UNROLL: [1, 4]}]
    sum_sparse: *narrow
