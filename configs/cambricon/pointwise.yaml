# For any MLU. Nobody has measured these. TILE_BYTES is the buffer that a tile may take. The
# vendor's own pointwise kernels may well be as fast, so each class waits for a measurement.
version: 1
backend: cambricon
ops:
  pointwise:
    dense: &tiles
      measure_first: true
      config: {TILE_BYTES: 262144}
      candidates: [{TILE_BYTES: [65536, 131072, 262144]}]
    converted: *tiles
    strided: *tiles
    masked: *tiles
    unaligned: *tiles
    transposed: *tiles
    transposed_unaligned: *tiles
