# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. All but `short` were also swept on other shapes, and `narrow` was not timed.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  softmax:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 33554432
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, ahead: 3145728}
      native_below: 16777216
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64, ahead: 2097152}
      native_below: 393216
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 8388608
    outer:
      config: {BLOCK: 4096, WIDTH: 32, num_warps: 4}
      native_below: 4194304
    narrow:
      native_below: 4611686018427387904
  # These hold two tensors, and gain nothing from prefetching.
  softmax_backward: &backward
    medium:
      config: {ahead: 0}
    long:
      config: {registers: 96, ahead: 0}
      native_below: 4194304
  log_softmax_backward: *backward
