# The interpreter spends milliseconds on a program whatever its size, so blocks are large.
# Not measured.
version: 1
backend: portable
ops:
  moe_sum:
    top2: &vectors {config: {BLOCK: 4096}}
    top4: *vectors
    top8: *vectors
    any_k: *vectors
    routed: *vectors
    strided: &elements {config: {BLOCK: 16384}}
  cat:
    aligned: *vectors
    converted: *vectors
    many: *vectors
    many_strided: *vectors
    many_converted: *vectors
    unaligned: *elements
    many_unaligned: *elements
    transposed: &tiles {config: {TILE_BYTES: 65536, TILE_ROWS: 128}}
    transposed_unaligned: *tiles
  gather:
    expanded: *vectors
    sparse: *elements
    inner_2k: *elements
    inner_4k: *elements
    inner_8k: *elements
    inner_16k: *elements
    inner_32k: *elements
    inner_64k: *elements
    inner_128k: *elements
    inner_long: *elements
    outer_2k: *elements
    outer_4k: *elements
    outer_8k: *elements
    outer_16k: *elements
    outer_32k: *elements
    outer_64k: *elements
    outer_128k: *elements
    outer_long: *elements
    transposed_2k: *elements
    transposed_4k: *elements
    transposed_8k: *elements
    transposed_16k: *elements
    transposed_32k: *elements
    transposed_64k: *elements
    transposed_128k: *elements
    transposed_long: *elements
