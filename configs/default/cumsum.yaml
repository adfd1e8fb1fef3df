# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  cumsum:
    short:
      config: &plain
        BLOCK: 1024
        WIDTH: 1024
        num_warps: 4
        TASKS_PER_CORE: 8
        stages: 1
        evict_first: false
        patience: 0
        registers: 0
        ahead: 0
      native_below: 16777216
      candidates:
        - {BLOCK: [1024, 2048], num_warps: [2, 4]}
    medium:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 16384, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 4194304
      candidates:
        - {BLOCK: [2048, 4096], num_warps: 4, registers: [0, 64]}
    long:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 1048576
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
        - {BLOCK: 8192, num_warps: 8, patience: 64, registers: [64, 128]}
    outer_short:
      config: {<<: *plain, BLOCK: 1024, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8}
      native_below: 16777216
      candidates:
        - {BLOCK: [1024, 2048]}
    outer:
      config: {<<: *plain, BLOCK: 2048, WIDTH: 16, num_warps: 4, TASKS_PER_CORE: 1}
      native_below: 4194304
      candidates:
        - {BLOCK: [2048, 4096], WIDTH: [16, 32], stages: [1, 4]}
    narrow:
      config: {<<: *plain, BLOCK: 256, WIDTH: 32, num_warps: 1, TASKS_PER_CORE: 8}
      measure_first: true
      native_below: 4194304
      candidates:
        - {BLOCK: [256, 1024]}
    single:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 8}
      measure_first: true
      native_below: 1048576
      candidates:
        - {BLOCK: 4096, num_warps: 4, patience: 64, registers: [0, 64, 96]}
