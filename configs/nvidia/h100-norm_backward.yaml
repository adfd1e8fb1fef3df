# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  norm_backward:
    short:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 3, stages: 3}
      native_below: 8388608
    long:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 2, stages: 4}
      native_below: 8388608
