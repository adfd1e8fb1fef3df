# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. `medium` and `outer` were also swept on other shapes, and `narrow` was not timed.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  reduce:
    short:
      config: {BLOCK: 1024, WIDTH: 512, num_warps: 4, evict_first: true}
      native_below: 33554432
    medium:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, evict_first: true}
      native_below: 33554432
    long:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 32, evict_first: true}
      native_below: 33554432
    outer_short:
      config: {BLOCK: 2048, WIDTH: 512, num_warps: 2, evict_first: true}
      native_below: 33554432
    outer:
      config: {BLOCK: 2048, WIDTH: 64, num_warps: 8, TASKS_PER_CORE: 4, evict_first: true}
      native_below: 33554432
    narrow:
      native_below: 4611686018427387904
  # Comparing costs more at the end of a row than adding does, so these take more steps along it.
  amax: &extreme
    medium:
      config: {BLOCK: 1024, WIDTH: 512, num_warps: 2}
  amin: *extreme
  argmax: &place
    medium:
      config: {BLOCK: 1024, WIDTH: 256, num_warps: 4}
    outer:
      config: {BLOCK: 4096, num_warps: 4, TASKS_PER_CORE: 8}
    long:
      config: {TASKS_PER_CORE: 8}
      native_below: 393216
  argmin: *place
