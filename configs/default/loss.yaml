# For any card, measured on none.
version: 2
ops:
  cross_entropy:
    "*":
      config: {BLOCK: 4096, num_warps: 4, TASKS_PER_CORE: 16, evict_first: false}
      candidates:
        - {BLOCK: [2048, 8192], evict_first: [false, true]}
        - {TASKS_PER_CORE: [4, 64], evict_first: [false, true]}
    short:
      config: {BLOCK: 1024, num_warps: 2}
      candidates: [{BLOCK: [256, 1024], num_warps: 1}]
  rescale:
    any:
      config: {BLOCK: 8192, num_warps: 8}
      candidates: [{BLOCK: [2048, 4096], num_warps: 4}]
  nll_loss:
    any: {use: native, config: {BLOCK: 1024}, candidates: [{BLOCK: [512, 2048]}]}
