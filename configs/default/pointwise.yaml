# Starting points for any card, measured on none. BLOCK counts 16-byte units of the widest tensor.
version: 1
ops:
  pointwise:
    strided: &flat
      config: {BLOCK: 256, num_warps: 4, evict_first: false, backwards: false}
      native_below: 4194304
      candidates:
        - {BLOCK: [256, 512, 1024], num_warps: [4, 8]}
    converted: *flat
    unaligned: *flat
    # PyTorch's own kernels are vectorised for these calls.
    dense: {<<: *flat, measure_first: true}
    masked:
      config: {BLOCK: 512, num_warps: 4}
      native_below: 4194304
      candidates:
        - {BLOCK: [256, 512, 1024], num_warps: [4, 8]}
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 64, num_warps: 8}
      native_below: 4194304
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [64, 128], num_warps: [4, 8]}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 4}
      native_below: 4194304
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [16, 32, 64], num_warps: [4, 8]}
