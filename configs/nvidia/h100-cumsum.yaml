# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. `narrow` was not timed, and `outer_short` has softmax's config, untimed.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  cumsum:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 16777216
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4}
      native_below: 4194304
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64}
      native_below: 65536
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 16777216
    outer:
      config: {BLOCK: 2048, WIDTH: 16, num_warps: 4, TASKS_PER_CORE: 1, stages: 4}
      native_below: 4194304
    narrow:
      native_below: 4611686018427387904
    single: # PyTorch was faster at both sizes tried
      native_below: 4611686018427387904
