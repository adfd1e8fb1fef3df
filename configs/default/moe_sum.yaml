# Starting points for any card, measured on none. BLOCK counts 16-byte units, or elements in
# `strided`.
version: 1
ops:
  moe_sum:
    top2: &vectors
      config: {BLOCK: 256, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [128, 256, 512], num_warps: 4, evict_first: [false, true]}
        - {BLOCK: [256, 512, 1024], num_warps: 8, evict_first: [false, true]}
    top4: *vectors
    top8: *vectors
    any_k: *vectors
    routed: *vectors
    strided:
      config: {BLOCK: 1024, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [256, 512, 1024, 2048], num_warps: [4, 8], evict_first: [false, true]}
