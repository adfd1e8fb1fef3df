# From a sweep of configs over the benchmark cases, and for `backwards` over two whole models.
# The thresholds are the defaults.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  pointwise:
    # On large calls PyTorch was ahead, or within 1%, in every case.
    dense: {config: {BLOCK: 128, num_warps: 4, backwards: false}}
    converted: {config: {BLOCK: 256, num_warps: 4, backwards: true}, measured: config}
    strided: {config: {BLOCK: 256, num_warps: 4, backwards: false}, measured: config}
    unaligned: {config: {BLOCK: 128, num_warps: 4, backwards: false}, measured: config}
    masked: {config: {BLOCK: 512, num_warps: 8}, measured: config}
    transposed: {config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}, measured: config}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 8}
      measured: config
