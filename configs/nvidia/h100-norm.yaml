# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. norm's `medium` and `outer` were also swept on other shapes.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  norm:
    short: {config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}, native_below: 8 MiB, measured: config}
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, registers: 64, ahead: 3 MiB}
      native_below: 32 MiB
      measured: config
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64, ahead: 2 MiB}
      native_below: 1 MiB
      measured: config
    # It has softmax's config.
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 4 MiB
      measured: false
    outer:
      config: {BLOCK: 4096, WIDTH: 16, num_warps: 2, registers: 128, ahead: 4 MiB}
      native_below: 4 MiB
      measured: config
    narrow: {use: native, measured: false}
  # Its three sums take long enough that rows over 8,192 do better in several programs.
  layer_norm:
    medium: {config: {WIDTH: 8192, patience: 64}, measured: config}
  norm_backward:
    short:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 3, stages: 3}
      native_below: 8 MiB
      measured: config
    long:
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 2, stages: 4}
      native_below: 8 MiB
      measured: config
