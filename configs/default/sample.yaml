# For any card, from a sweep on an H200. BLOCK counts the tokens that are summed at a time.
version: 2
ops:
  sample:
    "*":
      config: {BLOCK: 2048, num_warps: 4, TASKS_PER_CORE: 8, LANES: 256, list_warps: 8}
      candidates: [{BLOCK: [1024, 4096]}, {BLOCK: 4096, num_warps: 8}]
