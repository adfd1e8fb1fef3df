# From a sweep of configs over the benchmark cases, and for `backwards` over two whole models.
# The sizes below which calls go native are the defaults.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  pointwise:
    dense:
      config: {BLOCK: 128, num_warps: 4, backwards: false}
      native_below: 1099511627776 # PyTorch was ahead, or within 1%, in every case
    converted:
      config: {BLOCK: 256, num_warps: 4, backwards: true}
    strided:
      config: {BLOCK: 256, num_warps: 4, backwards: false}
    unaligned:
      config: {BLOCK: 128, num_warps: 4, backwards: false}
    masked:
      config: {BLOCK: 512, num_warps: 8}
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 8}
