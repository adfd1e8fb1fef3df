# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings. Also swept on other shapes: reduce's `medium` and `outer`, and softmax's timed
# classes but `short`.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  reduce:
    short:
      config: {BLOCK: 1024, WIDTH: 512, num_warps: 4, evict_first: true}
      native_below: 32 MiB
      measured: config
    medium:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, evict_first: true}
      native_below: 32 MiB
      measured: config
    long:
      use: kernel
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 32, evict_first: true}
      native_below: 32 MiB
      measured: config
    outer_short:
      config: {BLOCK: 2048, WIDTH: 512, num_warps: 2, evict_first: true}
      native_below: 32 MiB
      measured: config
    outer:
      config: {BLOCK: 2048, WIDTH: 64, num_warps: 8, TASKS_PER_CORE: 4, evict_first: true}
      native_below: 32 MiB
      measured: config
    narrow: {use: native, measured: false}
  # Comparing costs more at the end of a row than adding does, so these take more steps along it.
  amax: &amax
    medium: {config: {BLOCK: 1024, WIDTH: 512, num_warps: 2}, measured: config}
  amin: *amax
  argmax: &argmax
    medium: {config: {BLOCK: 1024, WIDTH: 256, num_warps: 4}, measured: config}
    outer: {config: {BLOCK: 4096, num_warps: 4, TASKS_PER_CORE: 8}, measured: config}
    long: {config: {TASKS_PER_CORE: 8}, native_below: 384 KiB, measured: config}
  argmin: *argmax
  # `max` with indices loses on rows of 1,000, and `any` was timed on long rows only.
  max: &max
    "*": {use: native, measured: false}
    long: {use: kernel, native_below: 1 MiB, measured: config}
  min: *max
  any: *max
  all: *max
  softmax:
    short:
      use: kernel
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 32 MiB
      measured: config
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4, ahead: 3 MiB}
      native_below: 16 MiB
      measured: config
    long:
      use: kernel
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64, ahead: 2 MiB}
      native_below: 384 KiB
      measured: config
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 8 MiB
      measured: config
    outer: {config: {BLOCK: 4096, WIDTH: 32, num_warps: 4}, native_below: 4 MiB, measured: config}
    narrow: {use: native, measured: false}
  # These hold two tensors, and gain nothing from prefetching.
  softmax_backward: &softmax_backward
    medium: {config: {ahead: 0}, measured: config}
    long: {config: {registers: 96, ahead: 0}, native_below: 4 MiB, measured: config}
  log_softmax_backward: *softmax_backward
  cumsum:
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 16 MiB
      measured: config
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4}
      native_below: 4 MiB
      measured: config
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4, patience: 64, registers: 64}
      native_below: 64 KiB
      measured: config
    # It has softmax's config.
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 16 MiB
      measured: false
    outer:
      config: {BLOCK: 2048, WIDTH: 16, num_warps: 4, TASKS_PER_CORE: 1, stages: 4}
      native_below: 4 MiB
      measured: config
    narrow: {use: native, measured: false}
    # PyTorch was faster at both sizes tried.
    single: {use: native}
  topk:
    router:
      config: {BLOCK: 2048, num_warps: 4, evict_first: true}
      native_below: 512 KiB
      measured: config
    long:
      config: {BLOCK: 2048, num_warps: 4, evict_first: true}
      native_below: 60 KiB
      measured: config
    outer:
      use: kernel
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      native_below: 1 MiB
      measured: config
