# For any card, measured on none.
version: 2
ops:
  # BLOCK counts 16-byte units, or elements in the flat `unaligned` classes. In the `many` classes,
  # native_below is the size of an average input, as the host's cost grows with their count.
  cat:
    "*":
      config: {num_warps: 4}
      candidates: [{BLOCK: [256, 512, 1024], num_warps: [4, 8], evict_first: [false, true]}]
    # On contiguous inputs, PyTorch is within a few percent of each class that is native here.
    aligned: {use: native, config: {BLOCK: 512, evict_first: false}, native_below: 4 MiB}
    converted: {config: {BLOCK: 512, evict_first: false}, native_below: 4 MiB}
    many: {use: native, config: {BLOCK: 512, evict_first: false}, native_below: 1 MiB}
    many_strided: &many_strided {config: {BLOCK: 512, evict_first: false}, native_below: 512 KiB}
    many_converted: *many_strided
    unaligned:
      config: {BLOCK: 2048, evict_first: false}
      native_below: 4 MiB
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: [4, 8], evict_first: [false, true]}]
    many_unaligned:
      use: native
      config: {BLOCK: 2048, evict_first: false}
      native_below: 512 KiB
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: [4, 8], evict_first: [false, true]}]
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 64, num_warps: 8}
      native_below: 2 MiB
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [64, 128], num_warps: [4, 8]}
        - {TILE_BYTES: 32768, TILE_ROWS: [64, 128], num_warps: [8, 16]}
    transposed_unaligned:
      config: {TILE_BYTES: 8192, TILE_ROWS: 64}
      native_below: 2 MiB
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [16, 32, 64], num_warps: [4, 8]}
        - {TILE_BYTES: 32768, TILE_ROWS: [32, 64], num_warps: [8, 16]}
  # The configs stage at most 64 KiB, which every NVIDIA GPU has room for. Along rows, only staged
  # lines of 8 KiB and more win clearly on an H100. With `strips`, native_below counts the input if
  # that is smaller than the result.
  gather:
    "*": {config: {STAGED_BYTES: 64 KiB, STRIP: 1}, native_below: 2 MiB}
    expanded:
      config: {method: flat, BLOCK: 256, num_warps: 4}
      native_below: 4 MiB
      candidates: [{BLOCK: [128, 256, 512, 1024], num_warps: [4, 8]}]
    sparse:
      use: native
      config: {method: flat, BLOCK: 256, num_warps: 4}
      native_below: 4 MiB
      candidates: [{BLOCK: [128, 256, 512, 1024], num_warps: [4, 8]}]
    inner_2k: &inner_2k
      use: native
      config: {method: flat, BLOCK: 1024, num_warps: 8}
      candidates:
        - {method: flat, BLOCK: [512, 1024], num_warps: [4, 8]}
        - {method: staged, STAGED_BYTES: 4 KiB, BLOCK: 1024, num_warps: [4, 8]}
    inner_4k: *inner_2k
    inner_8k:
      config: {method: staged, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 8 KiB}
      candidates: &one_line
        - {method: staged, BLOCK: [1024, 2048], num_warps: 8}
        - {method: staged, BLOCK: [2048, 4096], num_warps: 16}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    inner_16k:
      config: {method: staged, BLOCK: 2048, num_warps: 16, STAGED_BYTES: 16 KiB}
      candidates: *one_line
    inner_32k: &inner_32k
      config: {method: staged, BLOCK: 2048, num_warps: 16, STAGED_BYTES: 32 KiB}
      candidates: *one_line
    inner_64k: *inner_32k
    inner_128k: {<<: *inner_32k, use: native}
    inner_long: &long
      use: native
      config: {method: flat, BLOCK: 1024, num_warps: 8}
      native_below: 16 MiB
      candidates: [{method: flat, BLOCK: [1024, 4096], num_warps: [8, 16]}]
    outer_2k: &outer_2k
      config: {method: staged, BLOCK: 2048, num_warps: 16, STRIP: 16}
      candidates: &staged
        - {method: staged, STAGED_BYTES: [16 KiB, 32 KiB], BLOCK: 1024, num_warps: 8}
        - {method: staged, STAGED_BYTES: [64 KiB, 128 KiB, 256 KiB], BLOCK: 4096, num_warps: 16}
        - {method: strips, STRIP: [16, 64], BLOCK: 512, num_warps: 4}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    outer_4k: *outer_2k
    outer_8k: *outer_2k
    outer_16k: &outer_16k
      config: {method: strips, BLOCK: 512, num_warps: 4, STRIP: 64}
      native_below: 24 MiB
      candidates: *staged
    outer_32k: *outer_16k
    outer_64k: &outer_64k
      config: {method: strips, BLOCK: 512, num_warps: 4, STRIP: 64}
      native_below: 24 MiB
      candidates:
        - {method: strips, STRIP: [16, 32, 64], BLOCK: [512, 1024], num_warps: 4}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    outer_128k: *outer_64k
    outer_long: *outer_64k
    transposed_2k:
      config: {method: staged, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 16 KiB, STRIP: 16}
      candidates: *staged
    transposed_4k: *outer_2k
    transposed_8k: *outer_2k
    transposed_16k: &transposed_16k {<<: *outer_2k, use: native}
    transposed_32k: *transposed_16k
    transposed_64k: *transposed_16k
    transposed_128k: *transposed_16k
    transposed_long: *long
  arange:
    any: {use: native, config: {BLOCK: 1024}, candidates: [{BLOCK: [512, 2048]}]}
