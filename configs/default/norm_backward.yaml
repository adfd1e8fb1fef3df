# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  norm_backward:
    short: &rows
      config: {BLOCK: 2048, WIDTH: 8192, TASKS_PER_CORE: 4, num_warps: 4}
      native_below: 4194304
      candidates: [{BLOCK: [1024, 2048], TASKS_PER_CORE: [2, 4, 8], num_warps: 4}]
    long: *rows
