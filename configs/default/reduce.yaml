# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  reduce:
    short:
      config: &plain
        BLOCK: 1024
        WIDTH: 512
        num_warps: 4
        TASKS_PER_CORE: 16
        stages: 1
        evict_first: false
      native_below: 16777216
      candidates:
        - {BLOCK: [1024, 2048], WIDTH: [128, 512], evict_first: [false, true]}
    medium:
      config: {<<: *plain, BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 16}
      native_below: 33554432
      candidates:
        - {BLOCK: [1024, 2048], WIDTH: [256, 1024], evict_first: [false, true]}
    long:
      config: {<<: *plain, BLOCK: 1024, WIDTH: 1024, num_warps: 4, TASKS_PER_CORE: 16}
      native_below: 33554432
      candidates:
        - {TASKS_PER_CORE: [8, 32], evict_first: [false, true]}
        - {BLOCK: 4096, WIDTH: 4096, num_warps: 8, TASKS_PER_CORE: [4, 16], evict_first: [false, true]}
    outer_short:
      config: {<<: *plain, BLOCK: 2048, WIDTH: 512, num_warps: 2, TASKS_PER_CORE: 8}
      native_below: 33554432
      candidates:
        - {evict_first: [false, true]}
        - {BLOCK: 4096, WIDTH: 1024, num_warps: 4, evict_first: [false, true]}
    outer:
      config: {<<: *plain, BLOCK: 4096, WIDTH: 64, num_warps: 4, TASKS_PER_CORE: 8}
      native_below: 33554432
      candidates:
        - {BLOCK: [2048, 4096], TASKS_PER_CORE: [8, 16], evict_first: [false, true]}
    narrow:
      config: {<<: *plain, BLOCK: 256, WIDTH: 64, num_warps: 1, TASKS_PER_CORE: 8}
      measure_first: true
      native_below: 4194304
      candidates:
        - {BLOCK: [256, 1024]}
  argmax: &place
    long: {native_below: 393216}
  argmin: *place
