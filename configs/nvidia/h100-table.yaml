# From `opreg tune`.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  merge_rows:
    short_rows: {config: {BLOCK: 1024, ROWS: 64, CHUNK: 16, UNROLL: 4, num_warps: 4}}
    long_rows: {config: {BLOCK: 1024, ROWS: 64, CHUNK: 32, UNROLL: 8, num_warps: 4}}
    unaligned: {config: {BLOCK: 512, ROWS: 32, CHUNK: 16, UNROLL: 4, num_warps: 4}}
  take_rows:
    short_rows: {config: {BLOCK: 4096, ROWS: 128, num_warps: 4}}
    long_rows: &long_rows {config: {BLOCK: 2048, ROWS: 128, num_warps: 4}}
    unaligned: *long_rows
