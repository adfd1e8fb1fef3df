# For any card, measured on none.
version: 2
ops:
  norm:
    "*":
      config:
        {TASKS_PER_CORE: 8, stages: 1, evict_first: false, patience: 0, registers: 0, ahead: 0}
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      native_below: 8 MiB
      candidates: [{BLOCK: [1024, 2048], num_warps: [2, 4]}]
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 4}
      native_below: 32 MiB
      candidates: [{BLOCK: [2048, 4096], num_warps: 4, registers: [0, 64]}]
    long:
      config: {BLOCK: 4096, WIDTH: 8192, num_warps: 4}
      native_below: 1 MiB
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
        - {BLOCK: 8192, num_warps: 8, patience: 64, registers: [64, 128]}
    outer_short:
      config: {BLOCK: 1024, WIDTH: 32, num_warps: 1}
      native_below: 4 MiB
      candidates: [{BLOCK: [1024, 2048]}]
    outer:
      config: {BLOCK: 4096, WIDTH: 16, num_warps: 4}
      native_below: 4 MiB
      candidates: [{BLOCK: [2048, 4096], WIDTH: [16, 32], stages: [1, 4]}]
    narrow:
      use: native
      config: {BLOCK: 256, WIDTH: 32, num_warps: 1}
      native_below: 4 MiB
      candidates: [{BLOCK: [256, 1024]}]
  norm_backward:
    "*":
      config:
        {BLOCK: 2048, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 4, stages: 1, evict_first: false}
      native_below: 8 MiB
      candidates: [{TASKS_PER_CORE: [2, 3, 4], stages: [1, 3, 4]}]
