# For any card, measured on none.
version: 2
ops:
  indexing:
    "*": {config: {BLOCK: 128, num_warps: 4, evict_first: true}, native_below: 8 MiB}
    take_slices: &take_slices
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096}
      candidates: [{TILE_BYTES: [4096, 8192], num_warps: [4, 8], evict_first: [false, true]}]
    # PyTorch copies whole rows about as fast.
    take_rows:
      use: native
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096}
      native_below: 96 MiB
      candidates: [{TILE_BYTES: [4096, 8192], num_warps: [4, 8], evict_first: [false, true]}]
    put_rows: *take_slices
    atomic_rows: *take_slices
    take_elements:
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, num_warps: 16, evict_first: false}
      candidates: [{TILE_BYTES: [2048, 8192, 16384], num_warps: [8, 16]}]
    put_elements: &put_elements
      use: native
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024}
      candidates: [{TILE_BYTES: [512, 1024, 2048], num_warps: [4, 8]}]
    points: *put_elements
    atomic_elements: *put_elements
    slabs_inner: *put_elements
    slabs:
      config: {TILE_BYTES: 512, ROW_BYTES: 512, SLAB_BYTES: 16 MiB}
      candidates: [{TILE_BYTES: [512, 1024], SLAB_BYTES: [4 MiB, 8 MiB, 16 MiB]}]
    # Without PTX these run the kernels of the classes above, and read their settings.
    take_lines: &take_lines
      use: native
      config:
        {TILE_BYTES: 2048, ROW_BYTES: 2048, num_warps: 8, evict_first: false, STRIP_BYTES: 512,
         WINDOW: 32, UNROLL: 4, TURNS: 1, CELLS: 8192}
      candidates: [{num_warps: [4, 8, 16]}]
    put_lines: *take_lines
    add_lines: *take_lines
    sum_table: &sum_table
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, STRIP_BYTES: 512, WINDOW: 32, UNROLL: 8, TURNS: 1}
      native_below: 16 MiB
      candidates: [{UNROLL: [4, 8], WINDOW: [16, 32]}]
    sum_rows: *sum_table
    sum_narrow: {<<: *sum_table, use: native}
    sum_elements: &sum_elements
      use: native
      config: {TILE_BYTES: 2048, ROW_BYTES: 2048, STRIP_BYTES: 512, WINDOW: 32, UNROLL: 8, TURNS: 1}
      candidates: [{UNROLL: [4, 8]}]
    sum_sparse: *sum_elements
