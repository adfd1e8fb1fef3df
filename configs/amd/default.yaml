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
    # Staging lines takes PTX. Without it, only strips along an outer dim win clearly on an H100.
    inner_2k: &level
      use: native
      config: {method: flat, BLOCK: 1024, num_warps: 4}
      candidates: &unstaged [{method: [flat, strips], BLOCK: [1024, 4096], num_warps: [2, 8]}]
    inner_4k: *level
    inner_8k: *level
    inner_16k: *level
    inner_32k: *level
    inner_64k: *level
    inner_128k: *level
    inner_long: *level
    transposed_2k: *level
    transposed_4k: *level
    transposed_8k: *level
    transposed_16k: *level
    transposed_32k: *level
    transposed_64k: *level
    transposed_128k: *level
    transposed_long: *level
    outer_2k: &strips
      config: {method: strips, BLOCK: 1024, num_warps: 2, STRIP: 64}
      native_below: 24 MiB
      candidates: *unstaged
    outer_4k: *strips
    outer_8k: *strips
    outer_16k: *strips
    outer_32k: *strips
    outer_64k: *strips
    outer_128k: *strips
    outer_long: *strips
