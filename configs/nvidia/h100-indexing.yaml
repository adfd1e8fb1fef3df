# From a sweep of each class's configs over the benchmark cases, and of sizes against PyTorch.
# `CELLS` and `TURNS` were also swept on other shapes.
# A size is taken where about 5 µs are saved. A native_below of 2**40 means always native.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  indexing:
    take_slices: &rows
      config: {TILE_BYTES: 4096, ROW_BYTES: 4096, num_warps: 4, evict_first: true}
      native_below: 8388608
    take_rows: {<<: *rows, native_below: 100663296}
    put_rows: *rows
    atomic_rows: {<<: *rows, native_below: 4194304}

    take_lines: &lines {config: {num_warps: 8, CELLS: 32768}, native_below: 4194304}
    put_lines: *lines
    add_lines: *lines

    take_elements:
      config: {TILE_BYTES: 8192, ROW_BYTES: 8192, num_warps: 16, evict_first: false}
      native_below: 8388608
    put_elements: &elements
      config: {TILE_BYTES: 1024, ROW_BYTES: 1024, num_warps: 4, evict_first: true}
      native_below: 8388608
    slabs:
      config: {TILE_BYTES: 512, ROW_BYTES: 512, num_warps: 4, SLAB_BYTES: 16777216}
      native_below: 8388608
    atomic_elements: &slower {<<: *elements, native_below: 1099511627776}
    slabs_inner: *slower
    points: *slower # not timed: it makes a pass for each index, and PyTorch makes one in all

    sum_table: &sums
      config: {TILE_BYTES: 4096, num_warps: 4, STRIP_BYTES: 512, WINDOW: 64, UNROLL: 4, TURNS: 2}
      native_below: 5242880
    sum_rows: *sums
    sum_elements:
      config: &narrow {TILE_BYTES: 512, num_warps: 4, UNROLL: 2}
      native_below: 32768
      native_above: 4194304
    sum_sparse: {config: *narrow, native_below: 1099511627776}

  # The same kernels meet a different one of PyTorch's in each op.
  embedding_dense_backward:
    sum_table: &gradient {config: {UNROLL: 2}, native_below: 2097152}
    sum_rows: *gradient
  index_put:
    sum_table: &sorted_natively {native_below: 65536}
    sum_rows: *sorted_natively
  scatter_add:
    sum_table: &packed_natively {native_below: 20971520}
    sum_rows: *packed_natively

  # These never sum, and the gate hands back only what is under all of an op's thresholds.
  index: &never_sums
    sum_elements: {native_below: 1099511627776}
  index_select: *never_sums
  index_copy: *never_sums
  scatter: *never_sums
