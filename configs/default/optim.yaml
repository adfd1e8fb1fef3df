# For any card, measured on none. A task takes STEPS blocks of BLOCK elements.
version: 2
ops:
  adam:
    any:
      config: {BLOCK: 1024, STEPS: 4, num_warps: 4}
      native_below: 16 MiB
      candidates: [{BLOCK: [1024, 2048], STEPS: [1, 4, 16], num_warps: [4, 8]}]
  clipping:
    any:
      config: {BLOCK: 4096, STEPS: 4, num_warps: 4}
      native_below: 16 MiB
      candidates: [{BLOCK: [2048, 8192], STEPS: [1, 4, 16], num_warps: [4, 8]}]
