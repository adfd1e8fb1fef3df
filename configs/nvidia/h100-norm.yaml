# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. `medium` and `outer` were also swept on other shapes. `narrow` was not timed, and
# `outer_short` has softmax's config, untimed.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  norm:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 8388608
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, registers: 64, ahead: 3145728}
      native_below: 33554432
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64, ahead: 2097152}
      native_below: 1048576
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 4194304
    outer:
      config: {BLOCK: 4096, WIDTH: 16, num_warps: 2, registers: 128, ahead: 4194304}
      native_below: 4194304
    narrow:
      native_below: 4611686018427387904
  # Its three sums take long enough that rows over 8,192 do better in several programs.
  layer_norm:
    medium:
      config: {WIDTH: 8192, patience: 64}
