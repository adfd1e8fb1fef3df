# From sweeps of each class's configs over the benchmark cases, and of sizes against PyTorch.
# `CELLS` and the sums were also swept on other shapes.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  indexing:
    take_slices: &take_slices
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, num_warps: 4, evict_first: true}
      native_below: 8 MiB
    take_rows:
      use: kernel
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, num_warps: 4, evict_first: true}
      native_below: 96 MiB
    put_rows: *take_slices
    atomic_rows:
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, num_warps: 4, evict_first: true}
      native_below: 4 MiB
    take_lines: &take_lines {use: kernel, config: {num_warps: 8, CELLS: 32768}, native_below: 4 MiB}
    put_lines: *take_lines
    add_lines: *take_lines
    take_elements:
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, num_warps: 16, evict_first: false}
      native_below: 8 MiB
    put_elements:
      use: kernel
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, num_warps: 4, evict_first: true}
      native_below: 8 MiB
    slabs:
      config: {TILE_BYTES: 512, ROW_BYTES: 512, num_warps: 4, SLAB_BYTES: 16 MiB}
      native_below: 8 MiB
    atomic_elements: &atomic_elements
      use: native
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, num_warps: 4, evict_first: true}
    slabs_inner: *atomic_elements
    # It makes a pass for each index, and PyTorch makes one in all.
    points:
      use: native
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, num_warps: 4, evict_first: true}
      measured: false
    sum_table: &sum_table
      config: {TILE_BYTES: 2048, num_warps: 4, STRIP_BYTES: 512, WINDOW: 32, UNROLL: 8, TURNS: 1}
      native_below: 3 MiB
    sum_rows: *sum_table
    sum_narrow: {<<: *sum_table, use: kernel, native_below: 5 MiB}
    sum_elements:
      use: kernel
      config: {UNROLL: 8}
      native_below: 32 KiB
      native_above: 2 MiB
    sum_sparse: {use: native, config: {UNROLL: 8}}
  # The same kernels meet a different one of PyTorch's in each op.
  embedding_dense_backward:
    sum_table: &gradient {native_below: 2 MiB}
    sum_rows: *gradient
    sum_narrow: *gradient
  index_put:
    sum_table: {native_below: 64 KiB}
    sum_rows: {native_below: 64 KiB}
    sum_narrow: {native_below: 64 KiB}
  scatter_add:
    sum_table: {native_below: 5 MiB}
    sum_rows: {native_below: 5 MiB}
    sum_narrow: {use: native}
  # These never sum, and the gate hands back only what is under all of an op's thresholds.
  index: &index
    sum_elements: {use: native}
  index_select: *index
  index_copy: *index
  scatter: *index
