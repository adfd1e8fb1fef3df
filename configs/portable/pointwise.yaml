# The interpreter spends milliseconds on a program whatever its size, so blocks are large.
# Not measured.
version: 1
backend: portable
ops:
  pointwise:
    dense: &flat {config: {BLOCK: 4096}}
    converted: {config: {BLOCK: 4096, backwards: true}}
    strided: *flat
    masked: *flat
    unaligned: *flat
    transposed: &tiles {config: {TILE_BYTES: 65536, TILE_ROWS: 128}}
    transposed_unaligned: *tiles
