# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  norm_backward:
    short:
      config: &plain
        BLOCK: 2048
        WIDTH: 8192
        num_warps: 4
        TASKS_PER_CORE: 4
        stages: 1
        evict_first: false
      native_below: 8388608
      candidates:
        - {TASKS_PER_CORE: [2, 3, 4], stages: [1, 3, 4]}
    long:
      config: {<<: *plain, BLOCK: 2048, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 4}
      native_below: 8388608
      candidates:
        - {TASKS_PER_CORE: [2, 3, 4], stages: [1, 3, 4]}
