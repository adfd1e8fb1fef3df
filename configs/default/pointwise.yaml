# For any card, measured on none. BLOCK counts 16-byte units of the widest tensor, and
# native_below the bytes of the inputs and the result together.
version: 2
ops:
  pointwise:
    "*":
      config: {num_warps: 4}
      native_below: 32 MiB
      candidates:
        - {BLOCK: [128, 256, 512], num_warps: 4}
        - {BLOCK: [256, 512, 1024], num_warps: 8}
    strided: &strided {config: {BLOCK: 256, backwards: false}}
    converted: *strided
    unaligned: *strided
    # PyTorch's own kernels are vectorised for these calls.
    dense: {use: native, config: {BLOCK: 256, backwards: false}}
    masked:
      config: {BLOCK: 512, num_warps: 8}
      candidates: [{BLOCK: [512, 1024], num_warps: [4, 8]}]
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 64, num_warps: 8}
      candidates: [{TILE_BYTES: [8192, 16384], TILE_ROWS: [64, 128], num_warps: [4, 8]}]
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 8}
      candidates: [{TILE_BYTES: [8192, 16384], TILE_ROWS: [16, 32], num_warps: [4, 8]}]
  # These also take smaller calls.
  copy_: &copy_
    "*": {native_below: 16 MiB}
  add: *copy_
  sub: *copy_
  mul: *copy_
  neg: *copy_
  where: *copy_
  masked_fill: *copy_
  native_dropout_backward:
    "*": {use: native}
