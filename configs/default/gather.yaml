# Starting points for any card, measured on none. They stage at most 32 KiB, which every GPU has.
# native_below is the result that should save about 5 µs, which is what planning a size needs.
version: 1
ops:
  gather:
    expanded:
      config: {method: flat, BLOCK: 256, num_warps: 4}
      native_below: 4194304
      candidates: [{BLOCK: [128, 256, 512, 1024], num_warps: [4, 8]}]
    sparse:
      config: {method: flat, BLOCK: 256, num_warps: 4}
      native_below: 4194304
      candidates: [{BLOCK: [128, 256, 512, 1024], num_warps: [4, 8]}]

    inner_2k:
      config: {method: flat, BLOCK: 512, num_warps: 4, STAGED_BYTES: 8192, STRIP: 1}
      native_below: 4194304
      candidates:
        - {method: flat, BLOCK: [512, 1024], num_warps: [4, 8]}
        - {method: staged, STAGED_BYTES: [4096, 8192], BLOCK: 1024, num_warps: 4}
    inner_4k: &inner_short
      config: {method: staged, BLOCK: 1024, num_warps: 4, STAGED_BYTES: 8192, STRIP: 1}
      native_below: 4194304
      candidates:
        - {method: flat, BLOCK: [1024, 2048], num_warps: 8}
        - {method: staged, STAGED_BYTES: [4096, 8192], BLOCK: [1024, 2048], num_warps: [4, 8]}
    inner_8k: *inner_short
    inner_16k: &inner_medium
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
      native_below: 4194304
      candidates:
        - {method: flat, BLOCK: 4096, num_warps: 16}
        - {method: staged, BLOCK: [2048, 4096], num_warps: [8, 16]}
    inner_32k: *inner_medium
    inner_64k: &inner_large
      config: {method: flat, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 1}
      native_below: 4194304
      candidates:
        - {method: flat, BLOCK: [8192, 16384], num_warps: 32}
        - {method: staged, BLOCK: [4096, 8192], num_warps: [16, 32]}
    inner_128k: *inner_large
    inner_long:
      <<: *inner_large
      candidates: [{method: flat, BLOCK: [1024, 4096, 16384], num_warps: [8, 32]}]

    outer_2k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2097152
      candidates: &staged
        - {method: staged, STAGED_BYTES: [16384, 32768], BLOCK: [2048, 4096], num_warps: 8}
        - {method: staged, STAGED_BYTES: [32768, 65536], BLOCK: [4096, 8192], num_warps: 16}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
    outer_4k: &outer_medium
      config: {method: strips, BLOCK: 1024, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_below: 2097152
      candidates: &large
        - {method: staged, STAGED_BYTES: 32768, BLOCK: [2048, 4096], num_warps: 8}
        - {method: staged, STAGED_BYTES: [65536, 131072], BLOCK: [4096, 8192], num_warps: 16}
        - {method: strips, STRIP: [16, 64], BLOCK: 1024, num_warps: 4}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    outer_8k: *outer_medium
    outer_16k: *outer_medium
    outer_32k: &outer_large
      <<: *outer_medium
      candidates: &strips
        - {method: strips, STRIP: [16, 32, 64], BLOCK: [512, 1024], num_warps: 4}
        - {method: strips, STRIP: 16, BLOCK: 4096, num_warps: 16}
        - {method: flat, BLOCK: 1024, num_warps: 8}
    outer_64k: *outer_large
    outer_128k: *outer_large
    outer_long: *outer_large

    transposed_2k: &transposed_short
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2097152
      candidates: *staged
    transposed_4k: *transposed_short
    transposed_8k: {<<: *transposed_short, candidates: *large}
    transposed_16k: {<<: *transposed_short, candidates: *large}
    transposed_32k: &transposed_large
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 2097152
      candidates: *large
    transposed_64k: *transposed_large
    transposed_128k: {<<: *transposed_large, candidates: *strips}
    transposed_long: {<<: *transposed_large, candidates: *strips}
