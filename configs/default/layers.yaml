# For any card, measured on none.
version: 2
ops:
  fused_norm:
    "*": {config: {evict_first: false}}
    short:
      config: {BLOCK: 1024, WIDTH: 1024, num_warps: 4}
      candidates: [{BLOCK: [1024, 2048], num_warps: [2, 4]}]
    long:
      config: {BLOCK: 4096, WIDTH: 16384, num_warps: 8}
      candidates: [{BLOCK: [2048, 4096], num_warps: [4, 8]}]
  fused_norm_backward:
    "*":
      config:
        {BLOCK: 2048, WIDTH: 8192, num_warps: 4, TASKS_PER_CORE: 4, stages: 1, evict_first: false}
      candidates: [{TASKS_PER_CORE: [2, 3, 4], stages: [1, 3, 4]}]
  glu:
    any:
      config: {BLOCK: 1024, WIDTH: 256, num_warps: 4, evict_first: false}
      candidates: [{BLOCK: [1024, 2048], WIDTH: [256, 1024], num_warps: [4, 8]}]
  rotation:
    "*": {config: {BLOCK: 2048, num_warps: 4, stages: 1, evict_first: false}}
    plain: &plain
      config: {TASKS_PER_CORE: 256}
      candidates: [{BLOCK: [2048, 4096], num_warps: [4, 8]}]
    normed: *plain
    summing:
      config: {TASKS_PER_CORE: 4}
      candidates: [{TASKS_PER_CORE: [2, 3, 4], stages: [1, 2, 3]}]
