# The best of a sweep over the benchmarks' shapes.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  moe_route:
    any:
      config: {BLOCK: 1024, num_warps: 2}
  moe_route_backward:
    any:
      config: {BLOCK: 1024, num_warps: 1}
  moe_decode:
    any:
      config: {ROWS: 2, COLUMNS: 256, num_warps: 1}
  moe_glu_backward:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
    long_rows:
      config: {BLOCK: 256, ROWS: 128, num_warps: 1}
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 2}
