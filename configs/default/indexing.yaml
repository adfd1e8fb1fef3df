# Starting points for any card, measured on none. A native_below of 2**40 means always native.
version: 1
ops:
  indexing:
    take_slices: &rows
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true}
      native_below: 8388608
      candidates: [{TILE_BYTES: [4096, 8192], num_warps: [4, 8], evict_first: [false, true]}]
    take_rows: {<<: *rows, native_below: 1099511627776}
    put_rows: *rows
    atomic_rows: *rows

    take_elements:
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, BLOCK: 128, num_warps: 16, evict_first: false}
      native_below: 8388608
      candidates: [{TILE_BYTES: [2048, 8192, 16384], num_warps: [8, 16]}]
    put_elements: &elements
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, BLOCK: 128, num_warps: 4, evict_first: true}
      native_below: 1099511627776
      candidates: [{TILE_BYTES: [512, 1024, 2048], num_warps: [4, 8]}]
    points: *elements
    atomic_elements: *elements
    slabs_inner: *elements
    slabs:
      config:
        {TILE_BYTES: 512, ROW_BYTES: 512, BLOCK: 128, num_warps: 4, evict_first: true,
         SLAB_BYTES: 16777216}
      native_below: 8388608
      candidates: [{TILE_BYTES: [512, 1024], SLAB_BYTES: [4194304, 8388608, 16777216]}]

    # Without PTX these run the kernels of the classes above, and read their settings.
    take_lines: &lines
      config:
        {TILE_BYTES: 2048, ROW_BYTES: 2048, BLOCK: 128, num_warps: 8, evict_first: false,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2, TURNS: 1, CELLS: 8192}
      native_below: 1099511627776
      candidates: [{num_warps: [4, 8, 16]}]
    put_lines: *lines
    add_lines: *lines

    sum_table: &sums
      config:
        {TILE_BYTES: 4096, ROW_BYTES: 4096, BLOCK: 128, num_warps: 4, evict_first: true,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2, TURNS: 1}
      native_below: 16777216
      candidates: [{UNROLL: [1, 2, 4], STRIP_BYTES: [256, 512]}]
    sum_rows: *sums
    sum_elements: &narrow
      config:
        {TILE_BYTES: 512, ROW_BYTES: 512, BLOCK: 128, num_warps: 4, evict_first: true,
         STRIP_BYTES: 512, WINDOW: 64, UNROLL: 2, TURNS: 1}
      native_below: 1099511627776
      candidates: [{TILE_BYTES: [256, 512], UNROLL: [2, 4]}]
    sum_sparse: *narrow
