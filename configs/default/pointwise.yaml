# Starting points for any card, measured on none. BLOCK counts 16-byte units of the widest tensor,
# and native_below the bytes of the inputs and the result together.
version: 1
ops:
  pointwise:
    strided: &flat
      config: {BLOCK: 256, num_warps: 4, backwards: false}
      native_below: 33554432
      candidates:
        - {BLOCK: [128, 256, 512], num_warps: 4}
        - {BLOCK: [256, 512, 1024], num_warps: 8}
    converted: *flat
    unaligned: *flat
    # PyTorch's own kernels are vectorised for these calls.
    dense: {<<: *flat, measure_first: true}
    masked:
      config: {BLOCK: 512, num_warps: 8}
      native_below: 33554432
      candidates:
        - {BLOCK: [512, 1024], num_warps: [4, 8]}
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 64, num_warps: 8}
      native_below: 33554432
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [64, 128], num_warps: [4, 8]}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 8}
      native_below: 33554432
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [16, 32], num_warps: [4, 8]}
  # These wait until a plan pays, so they can afford to take smaller calls.
  copy_: &patient
    strided: &smaller {native_below: 16777216}
    converted: *smaller
    unaligned: *smaller
    masked: *smaller
    transposed: *smaller
    transposed_unaligned: *smaller
  add: *patient
  sub: *patient
  mul: *patient
  neg: *patient
  where: *patient
  masked_fill: *patient
