# For any Ascend chip. Nobody has measured these. TILE_BYTES is the buffer that a tile may take. The
# vendor's own pointwise kernels may well be as fast, so each class waits for a measurement.
version: 1
backend: ascend
ops:
  pointwise:
    dense: &tiles
      measure_first: true
      config: {TILE_BYTES: 131072}
      candidates: [{TILE_BYTES: [32768, 65536, 131072]}]
    converted: *tiles
    strided: *tiles
    masked: *tiles
    unaligned: *tiles
    transposed: *tiles
    transposed_unaligned: *tiles
