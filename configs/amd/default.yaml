# For any AMD GPU. Nobody has measured these. A wave is 64 lanes, so each class has half the
# default's waves, for the same work in a lane, and no candidate passes 1,024 threads.
version: 2
backend: amd
ops:
  moe_sum:
    "*":
      config: {num_warps: 2}
      candidates: [{BLOCK: [256, 512, 1024], num_warps: [2, 4]}]
  cat:
    "*":
      config: {num_warps: 2}
      candidates: [{BLOCK: [256, 512, 1024], num_warps: [2, 4]}]
    unaligned: &unaligned
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: [2, 4]}]
    many_unaligned: *unaligned
    transposed:
      config: {num_warps: 4}
      candidates: [{TILE_BYTES: [8192, 16384, 32768], TILE_ROWS: [64, 128], num_warps: [2, 4, 8]}]
    transposed_unaligned:
      candidates: [{TILE_BYTES: [8192, 16384, 32768], TILE_ROWS: [64, 128], num_warps: [2, 4, 8]}]
  # A compute unit has 64 KiB of shared memory, so longer lines are not staged.
  gather:
    expanded: &expanded
      config: {num_warps: 2}
      candidates: [{BLOCK: [256, 512, 1024], num_warps: [2, 4]}]
    sparse: *expanded
    inner_2k: &inner_2k
      config: {num_warps: 2}
      candidates: &inner_2k_grid
        - {method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}
        - {method: staged, STAGED_BYTES: [8192, 32768], BLOCK: [2048, 4096], num_warps: [4, 8]}
    inner_4k: *inner_2k
    inner_8k: *inner_2k
    inner_16k: &inner_16k
      config: {num_warps: 4}
      candidates: *inner_2k_grid
    inner_32k: *inner_16k
    inner_64k: &inner_64k
      config: {num_warps: 8}
      candidates: [{method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}]
    inner_128k: *inner_64k
    inner_long: *inner_64k
    outer_2k: *inner_16k
    outer_4k: *inner_2k
    outer_8k: *inner_2k
    outer_16k: *inner_2k
    outer_32k: &outer_32k
      config: {num_warps: 2}
      candidates: [{method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}]
    outer_64k: *outer_32k
    outer_128k: *outer_32k
    outer_long: *outer_32k
    transposed_2k: *inner_16k
    transposed_4k: *inner_16k
    transposed_8k: *inner_16k
    transposed_16k: *inner_16k
    transposed_32k: &transposed_32k
      config: {num_warps: 4}
      candidates: [{method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}]
    transposed_64k: *transposed_32k
    transposed_128k: *transposed_32k
    transposed_long: *transposed_32k
