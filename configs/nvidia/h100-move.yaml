# From `opreg tune`. Where native_below is left out, the default's estimate holds.
version: 2
backend: nvidia
device: NVIDIA H100 80GB HBM3
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  cat:
    aligned:
      use: kernel
      config: {BLOCK: 1024, num_warps: 4, evict_first: false}
      measured: config
    unaligned: {config: {BLOCK: 1024, num_warps: 4, evict_first: true}, measured: config}
    converted: {config: {BLOCK: 512, num_warps: 8, evict_first: false}, measured: config}
    many: {use: native, config: {BLOCK: 1024, num_warps: 8, evict_first: false}}
    many_strided: {config: {BLOCK: 512, num_warps: 4, evict_first: false}, measured: config}
    many_unaligned:
      use: kernel
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
      measured: config
    many_converted: {config: {BLOCK: 256, num_warps: 4, evict_first: true}, measured: config}
    transposed: {config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}, measured: config}
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 4}
      measured: config
  gather:
    expanded: {config: {method: flat, BLOCK: 512, num_warps: 8}, measured: config}
    sparse: {use: kernel, config: {method: flat, BLOCK: 256, num_warps: 8}, measured: config}
    inner_2k:
      use: kernel
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 8192, STRIP: 1}
      measured: config
    inner_4k:
      use: kernel
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 4096, STRIP: 1}
      measured: config
    inner_8k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 8192, STRIP: 1}
      measured: config
    inner_16k: &inner_16k
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
      measured: config
    inner_32k: *inner_16k
    inner_64k: &inner_64k
      use: kernel
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 32768, STRIP: 1}
      measured: config
    inner_128k: *inner_64k
    outer_2k:
      config: {method: staged, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      measured: config
    outer_4k: &outer_4k
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      measured: config
    outer_8k: *outer_4k
    outer_16k: *outer_4k
    outer_32k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 32}
      measured: config
    outer_64k: &outer_64k
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      measured: config
    outer_128k: *outer_64k
    transposed_2k: &transposed_2k
      use: kernel
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 16}
      measured: config
    transposed_4k: *transposed_2k
    transposed_8k:
      use: kernel
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      measured: config
    transposed_16k:
      use: kernel
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      measured: config
    transposed_32k: &transposed_32k
      use: kernel
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      measured: config
    transposed_64k: *transposed_32k
    transposed_128k: *transposed_32k
    inner_long:
      use: kernel
      config: {method: flat, BLOCK: 16384, num_warps: 8, STAGED_BYTES: 32768, STRIP: 1}
      measured: config
    outer_long:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_below: 8192100
    transposed_long:
      use: kernel
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 8192100
