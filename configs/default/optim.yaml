# For any card, measured on none. A program takes STEPS blocks of BLOCK elements.
version: 2
ops:
  adam:
    any:
      config: {BLOCK: 2048, STEPS: 1, num_warps: 8}
      native_below: 1 MiB
      candidates: [{BLOCK: [1024, 2048], STEPS: [1, 4], num_warps: [4, 8]}]
  clipping:
    any:
      config: {BLOCK: 8192, STEPS: 1, num_warps: 8}
      native_below: 1 MiB
      candidates: [{BLOCK: [1024, 4096], STEPS: [1, 4, 16], num_warps: 4}]
  # Each program ends by joining its warps' sums, so it takes more steps first.
  foreach_norm:
    any: {config: {BLOCK: 1024, STEPS: 16, num_warps: 4}}
