# From sweeps of each class's configs over the benchmark cases.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  fused_norm:
    short: {config: {BLOCK: 2048, num_warps: 2}}
    long: {config: {BLOCK: 4096, num_warps: 8}}
  fused_norm_backward:
    short: {config: {BLOCK: 2048, num_warps: 2, TASKS_PER_CORE: 4, stages: 3}}
    long: {config: {BLOCK: 8192, num_warps: 8, TASKS_PER_CORE: 1, stages: 4}}
  glu:
    any: {config: {BLOCK: 1024, WIDTH: 256, num_warps: 4}}
  rotation:
    plain: {config: {BLOCK: 4096, num_warps: 4, TASKS_PER_CORE: 256}}
    normed: {config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 256}}
    summing: {config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 3, stages: 3}}
