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
  # The configs stage at most 32 KiB, which every GPU has. Along rows, only staged lines of 8 KiB
  # and more win clearly on an H100.
  gather:
    expanded:
      config: {method: flat, BLOCK: 256, num_warps: 4}
      native_below: 4 MiB
      candidates: [{BLOCK: [128, 256, 512, 1024], num_warps: [4, 8]}]
    sparse:
      use: native
      config: {method: flat, BLOCK: 256, num_warps: 4}
      native_below: 4 MiB
      candidates: [{BLOCK: [128, 256, 512, 1024], num_warps: [4, 8]}]
    inner_2k:
      use: native
      config: {method: flat, BLOCK: 512, num_warps: 4, STAGED_BYTES: 8192, STRIP: 1}
      native_below: 4 MiB
      candidates:
        - {method: flat, BLOCK: [512, 1024], num_warps: [4, 8]}
        - {method: staged, STAGED_BYTES: [4096, 8192], BLOCK: 1024, num_warps: 4}
    inner_4k:
      use: native
      config: {method: staged, BLOCK: 1024, num_warps: 4, STAGED_BYTES: 8192, STRIP: 1}
      native_below: 4 MiB
      candidates: &short_lines
        - {method: flat, BLOCK: [1024, 2048], num_warps: 8}
        - {method: staged, STAGED_BYTES: [4096, 8192], BLOCK: [1024, 2048], num_warps: [4, 8]}
    inner_8k:
      config: {method: staged, BLOCK: 1024, num_warps: 4, STAGED_BYTES: 8192, STRIP: 1}
      native_below: 4 MiB
      candidates: *short_lines
    inner_16k: &inner_16k
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
      native_below: 4 MiB
      candidates:
        - {method: flat, BLOCK: 4096, num_warps: 16}
        - {method: staged, BLOCK: [2048, 4096], num_warps: [8, 16]}
    inner_32k: *inner_16k
    inner_64k: &inner_64k
      use: native
      config: {method: flat, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 1}
      native_below: 4 MiB
      candidates:
        - {method: flat, BLOCK: [8192, 16384], num_warps: 32}
        - {method: staged, BLOCK: [4096, 8192], num_warps: [16, 32]}
    inner_128k: *inner_64k
    inner_long:
      use: native
      config: {method: flat, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 1}
      native_below: 4 MiB
      candidates: [{method: flat, BLOCK: [1024, 4096, 16384], num_warps: [8, 32]}]
    outer_2k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2 MiB
      candidates: &staged
        - {method: staged, STAGED_BYTES: [16384, 32768], BLOCK: [2048, 4096], num_warps: 8}
        - {method: staged, STAGED_BYTES: [32768, 65536], BLOCK: [4096, 8192], num_warps: 16}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
    outer_4k: &outer_4k
      config: {method: strips, BLOCK: 1024, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_below: 2 MiB
      candidates: &large
        - {method: staged, STAGED_BYTES: 32768, BLOCK: [2048, 4096], num_warps: 8}
        - {method: staged, STAGED_BYTES: [65536, 131072], BLOCK: [4096, 8192], num_warps: 16}
        - {method: strips, STRIP: [16, 64], BLOCK: 1024, num_warps: 4}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    outer_8k: *outer_4k
    outer_16k: *outer_4k
    outer_32k: &outer_32k
      config: {method: strips, BLOCK: 1024, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_below: 2 MiB
      candidates: &strips
        - {method: strips, STRIP: [16, 32, 64], BLOCK: [512, 1024], num_warps: 4}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    outer_64k: *outer_32k
    outer_128k: *outer_32k
    outer_long: *outer_32k
    # These win on an H100, but a transposed gather took 1.3 times PyTorch's time on an H200.
    transposed_2k: &transposed_2k
      use: native
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2 MiB
      candidates: *staged
    transposed_4k: *transposed_2k
    transposed_8k: &transposed_8k
      use: native
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2 MiB
      candidates: *large
    transposed_16k: *transposed_8k
    transposed_32k: &transposed_32k
      use: native
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2 MiB
      candidates: *large
    transposed_64k: *transposed_32k
    transposed_128k: &transposed_128k
      use: native
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2 MiB
      candidates: *strips
    transposed_long: *transposed_128k
  arange:
    any: {use: native, config: {BLOCK: 1024}, candidates: [{BLOCK: [512, 2048]}]}
