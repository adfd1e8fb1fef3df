# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  norm:
    short:
      config: {BLOCK: 2048, WIDTH: 2048, TASKS_PER_CORE: 8, num_warps: 4, patience: 0}
      native_below: 1048576
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: [2, 4, 8]}]
    medium:
      config: {BLOCK: 4096, WIDTH: 16384, TASKS_PER_CORE: 8, num_warps: 4, patience: 0}
      native_below: 1048576
      candidates: [{BLOCK: [2048, 4096], num_warps: [4, 8]}]
    long: &long
      config: {BLOCK: 4096, WIDTH: 8192, TASKS_PER_CORE: 8, num_warps: 4, patience: 0}
      native_below: 1048576
      candidates: [{BLOCK: [4096, 8192], num_warps: [4, 8], patience: [0, 64]}]
    outer_short: &outer
      config: {BLOCK: 4096, WIDTH: 32, TASKS_PER_CORE: 8, num_warps: 4, patience: 0}
      native_below: 1048576
      candidates: [{BLOCK: [4096, 8192], WIDTH: [32, 64], num_warps: 8, patience: [0, 64]}]
    outer: *outer
    narrow: {<<: *outer, measure_first: true, candidates: [{BLOCK: 256, num_warps: 1}]}
