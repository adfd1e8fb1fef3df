# From `opreg tune`. Where native_below is left out, the default's estimate holds.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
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
    expanded: {config: {method: flat, BLOCK: 512, num_warps: 8}, native_below: 4 KiB}
    sparse: {use: kernel, config: {method: flat, BLOCK: 256, num_warps: 8}, native_below: 4 KiB}
    # From a sweep of ten shapes in each class, of 1 to 48 MiB.
    inner_2k: &inner_2k
      use: kernel
      config: {method: flat, BLOCK: 1024, num_warps: 8}
      native_below: 128 KiB
    inner_4k: *inner_2k
    inner_8k:
      config: {method: staged, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 8 KiB}
      native_below: 1 MiB
    inner_16k:
      config: {method: staged, BLOCK: 2048, num_warps: 16, STAGED_BYTES: 16 KiB}
      native_below: 1 MiB
    inner_32k:
      config: {method: staged, BLOCK: 2048, num_warps: 16, STAGED_BYTES: 32 KiB}
      native_below: 1 MiB
    inner_64k:
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 64 KiB}
      native_below: 1 MiB
    inner_128k:
      use: kernel
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 128 KiB}
      native_below: 1 MiB
    outer_2k: &whole
      use: kernel
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 128 KiB}
      native_below: 1 MiB
    outer_4k: *whole
    outer_8k: *whole
    outer_16k: &in_part
      use: kernel
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 256 KiB}
      native_below: 1 MiB
    outer_32k: *in_part
    outer_64k: &strips
      config: {method: strips, BLOCK: 512, num_warps: 4, STRIP: 64}
      native_below: 24 MiB
    outer_128k: *strips
    outer_long: *strips
    transposed_2k:
      config: {method: staged, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 16 KiB}
      native_below: 1 MiB
    transposed_4k:
      config: {method: staged, BLOCK: 2048, num_warps: 16, STAGED_BYTES: 64 KiB}
      native_below: 1 MiB
    transposed_8k: *whole
    transposed_16k: *whole
    transposed_32k: *in_part
    transposed_64k: *in_part
    transposed_128k: *in_part
    # Every pick costs a sector of L2 traffic, as it does for PyTorch.
    transposed_long: &level {use: native, config: {method: flat, BLOCK: 1024, num_warps: 8}}
    inner_long: *level
