# For any card, measured on none.
version: 2
ops:
  reduce:
    "*": {config: {stages: 1, evict_first: false}, native_below: 32 MiB}
    short:
      config: {BLOCK: 1024, WIDTH: 512, num_warps: 4, TASKS_PER_CORE: 16}
      candidates: [{BLOCK: [1024, 2048], WIDTH: [128, 512], evict_first: [false, true]}]
    medium:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 16}
      candidates: [{BLOCK: [1024, 2048], WIDTH: [256, 1024], evict_first: [false, true]}]
    # An H100 gains 1.14 times on a sum of everything, and more only in argmax and argmin.
    long:
      use: native
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 16}
      candidates:
        - {TASKS_PER_CORE: [8, 32], evict_first: [false, true]}
        - {BLOCK: 4096, WIDTH: 4096, num_warps: 8, TASKS_PER_CORE: [4, 16], evict_first: [false, true]}
    outer_short:
      config: {BLOCK: 2048, WIDTH: 512, num_warps: 2, TASKS_PER_CORE: 8}
      candidates:
        - {evict_first: [false, true]}
        - {BLOCK: 4096, WIDTH: 1024, num_warps: 4, evict_first: [false, true]}
    outer:
      config: {BLOCK: 4096, WIDTH: 64, num_warps: 4, TASKS_PER_CORE: 8}
      candidates: [{BLOCK: [2048, 4096], TASKS_PER_CORE: [8, 16], evict_first: [false, true]}]
    narrow:
      use: native
      config: {BLOCK: 256, WIDTH: 64, num_warps: 1, TASKS_PER_CORE: 8}
      native_below: 4 MiB
      candidates: [{BLOCK: [256, 1024]}]
  argmax: &argmax
    long: {use: kernel, native_below: 384 KiB}
  argmin: *argmax
  max: &unmeasured
    "*": {use: native}
  min: *unmeasured
  any: *unmeasured
  all: *unmeasured
  softmax:
    "*":
      config:
        {TASKS_PER_CORE: 8, stages: 1, evict_first: false, patience: 0, registers: 0, ahead: 0}
    # An H100 gains 1.0 to 1.24 times.
    short:
      use: native
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 32 MiB
      candidates: [{BLOCK: [1024, 2048], num_warps: [2, 4]}]
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4}
      native_below: 16 MiB
      candidates: [{BLOCK: [2048, 4096], num_warps: 4, registers: [0, 64]}]
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4}
      native_below: 1 MiB
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
        - {BLOCK: 8192, num_warps: 8, patience: 64, registers: [64, 128]}
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 8 MiB
      candidates: [{BLOCK: [1024, 2048]}]
    outer:
      config: {BLOCK: 4096, WIDTH: 32, num_warps: 4}
      native_below: 4 MiB
      candidates:
        - {BLOCK: [2048, 4096], WIDTH: [16, 32], stages: [1, 4]}
        - {BLOCK: 8192, TASKS_PER_CORE: 2, stages: 3, evict_first: true}
        - {BLOCK: 16384, num_warps: 8, TASKS_PER_CORE: 1, stages: 3, evict_first: true}
    narrow:
      use: native
      config: {BLOCK: 256, WIDTH: 32, num_warps: 1}
      native_below: 4 MiB
      candidates: [{BLOCK: [256, 1024]}]
  # An H100 gains 1.05 to 1.3 times.
  log_softmax_backward:
    long: {use: native}
  cumsum:
    "*":
      config:
        {num_warps: 4, TASKS_PER_CORE: 8, stages: 1, evict_first: false, patience: 0,
         registers: 0, ahead: 0}
    short:
      config: {BLOCK: 1024, WIDTH: 1024}
      native_below: 16 MiB
      candidates: [{BLOCK: [1024, 2048], num_warps: [2, 4]}]
    medium:
      config: {BLOCK: 4096, WIDTH: 16384}
      native_below: 4 MiB
      candidates: [{BLOCK: [2048, 4096], num_warps: 4, registers: [0, 64]}]
    long:
      config: {BLOCK: 4096, WIDTH: 8192}
      native_below: 1 MiB
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
        - {BLOCK: 8192, num_warps: 8, patience: 64, registers: [64, 128]}
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 16 MiB
      candidates: [{BLOCK: [1024, 2048]}]
    outer:
      config: {BLOCK: 2048, WIDTH: 16, TASKS_PER_CORE: 1}
      native_below: 4 MiB
      candidates: [{BLOCK: [2048, 4096], WIDTH: [16, 32], stages: [1, 4]}]
    narrow:
      use: native
      config: {BLOCK: 256, WIDTH: 32, num_warps: 1}
      native_below: 4 MiB
      candidates: [{BLOCK: [256, 1024]}]
    single:
      use: native
      config: {BLOCK: 4096, WIDTH: 8192}
      native_below: 1 MiB
      candidates: [{BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}]
  topk:
    "*": {config: {BLOCK: 2048, num_warps: 4, evict_first: false}}
    router:
      native_below: 512 KiB
      candidates:
        - {BLOCK: [1024, 2048], num_warps: 4}
        - {BLOCK: 512, num_warps: 1}
    long:
      native_below: 60 KiB
      candidates: [{BLOCK: [2048, 4096], evict_first: [false, true]}]
    outer:
      use: native
      native_below: 1 MiB
      candidates: [{BLOCK: 1024, num_warps: [1, 4]}]
