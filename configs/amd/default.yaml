# For any AMD GPU. Nobody has measured these. A wave is 64 lanes, so each class has half the
# default's waves, for the same work in a lane, and no candidate passes 1,024 threads.
version: 1
backend: amd
ops:
  moe_sum:
    top2: &two
      config: {num_warps: 2}
      candidates: [{BLOCK: [256, 512, 1024], num_warps: [2, 4]}]
    top4: *two
    top8: *two
    any_k: *two
    routed: *two
    strided: *two
  cat:
    aligned: *two
    converted: *two
    many: *two
    many_strided: *two
    many_converted: *two
    unaligned: &elements
      config: {num_warps: 2}
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: [2, 4]}]
    many_unaligned: *elements
    transposed: &tiles
      config: {num_warps: 4}
      candidates: [{TILE_BYTES: [8192, 16384, 32768], TILE_ROWS: [64, 128], num_warps: [2, 4, 8]}]
    transposed_unaligned: {<<: *tiles, config: {num_warps: 2}}
  gather:
    expanded: *two
    sparse: *two
    # A compute unit has 64 KiB of shared memory, so longer lines are not staged.
    inner_2k: &short
      config: {num_warps: 2}
      candidates: &staged
        - {method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}
        - {method: staged, STAGED_BYTES: [8192, 32768], BLOCK: [2048, 4096], num_warps: [4, 8]}
    inner_4k: *short
    inner_8k: *short
    inner_16k: &medium {config: {num_warps: 4}, candidates: *staged}
    inner_32k: *medium
    inner_64k: &long
      config: {num_warps: 8}
      candidates: &cached [{method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}]
    inner_128k: *long
    inner_long: *long
    outer_2k: *medium
    outer_4k: *short
    outer_8k: *short
    outer_16k: *short
    outer_32k: &strips {config: {num_warps: 2}, candidates: *cached}
    outer_64k: *strips
    outer_128k: *strips
    outer_long: *strips
    transposed_2k: *medium
    transposed_4k: *medium
    transposed_8k: *medium
    transposed_16k: *medium
    transposed_32k: &flat {config: {num_warps: 4}, candidates: *cached}
    transposed_64k: *flat
    transposed_128k: *flat
    transposed_long: *flat
