# Nobody has measured these, and the native_below values are guesses:
# `opreg tune` replaces both. TILE_BYTES is the buffer that a tile may take.
version: 1
ops:
  pointwise:
    strided: &tiles
      config: {TILE_BYTES: 131072}
      native_below: 16777216
      candidates: [{TILE_BYTES: [32768, 65536, 131072]}]
    masked: *tiles
    transposed: *tiles
    transposed_unaligned: *tiles
    # The vendor's own kernels are made for the first two. The last may move element by element.
    dense: &waiting {<<: *tiles, measure_first: true}
    converted: *waiting
    unaligned: *waiting
