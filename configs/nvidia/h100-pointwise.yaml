# From a sweep of each class's configs over the benchmark cases.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  pointwise:
    strided: &flat
      config: {BLOCK: 256, num_warps: 4, evict_first: false, backwards: false}
    converted: *flat
    unaligned: *flat
    # PyTorch is within 2% of this kernel at every size that was tried.
    dense: {<<: *flat, native_below: 1099511627776}
    masked:
      config: {BLOCK: 512, num_warps: 8}
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 4}
