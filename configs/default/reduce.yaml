# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  reduce:
    short: &inner
      config: {BLOCK: 2048, WIDTH: 2048, TASKS_PER_CORE: 16, num_warps: 4}
      native_below: 1048576
      candidates:
        - {BLOCK: [2048, 4096], WIDTH: [256, 1024, 4096], num_warps: [4, 8]}
    medium: *inner
    long:
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 16, num_warps: 8}
      native_below: 1048576
      candidates:
        - {BLOCK: [2048, 4096], WIDTH: 2048, TASKS_PER_CORE: [8, 32], num_warps: 4}
        - {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: [8, 32], num_warps: 8}
    outer_short:
      config: {BLOCK: 4096, WIDTH: 1024, TASKS_PER_CORE: 8, num_warps: 4}
      native_below: 1048576
      candidates:
        - {BLOCK: [2048, 4096], WIDTH: [512, 1024], num_warps: [2, 4]}
    outer: &outer
      config: {BLOCK: 4096, WIDTH: 128, TASKS_PER_CORE: 8, num_warps: 4}
      native_below: 1048576
      candidates:
        - {BLOCK: 4096, WIDTH: [64, 128, 256], TASKS_PER_CORE: [8, 16], num_warps: [4, 8]}
    narrow: {<<: *outer, measure_first: true, candidates: [{BLOCK: 256, num_warps: 1}]}
