# Written by `opreg tune`. Where native_below is left out, the default's estimate holds.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  cat:
    aligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: false}
      native_above: null
    unaligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
      native_above: null
    converted:
      config: {BLOCK: 512, num_warps: 8, evict_first: false}
      native_above: null
    many:
      config: {BLOCK: 1024, num_warps: 8, evict_first: false}
      native_below: 4611686018427387904
    many_strided:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      native_above: null
    many_unaligned:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
      native_above: null
    many_converted:
      config: {BLOCK: 256, num_warps: 4, evict_first: true}
      native_above: null
    transposed:
      config: {TILE_BYTES: 16384, TILE_ROWS: 128, num_warps: 8}
      native_above: null
    transposed_unaligned:
      config: {TILE_BYTES: 16384, TILE_ROWS: 32, num_warps: 4}
      native_above: null
  gather:
    expanded:
      config: {method: flat, BLOCK: 512, num_warps: 8}
      native_above: null
    sparse:
      config: {method: flat, BLOCK: 256, num_warps: 8}
      native_above: null
    inner_2k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 8192, STRIP: 1}
      native_above: null
    inner_4k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 4096, STRIP: 1}
      native_above: null
    inner_8k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 8192, STRIP: 1}
      native_above: null
    inner_16k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
      native_above: null
    inner_32k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 16384, STRIP: 1}
      native_above: null
    inner_64k:
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 32768, STRIP: 1}
      native_above: null
    inner_128k:
      config: {method: staged, BLOCK: 4096, num_warps: 32, STAGED_BYTES: 32768, STRIP: 1}
      native_above: null
    outer_2k:
      config: {method: staged, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    outer_4k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    outer_8k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    outer_16k:
      config: {method: strips, BLOCK: 4096, num_warps: 16, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    outer_32k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 32}
      native_above: null
    outer_64k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_above: null
    outer_128k:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_above: null
    transposed_2k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 16}
      native_above: null
    transposed_4k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 16384, STRIP: 16}
      native_above: null
    transposed_8k:
      config: {method: staged, BLOCK: 2048, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    transposed_16k:
      config: {method: staged, BLOCK: 4096, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    transposed_32k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    transposed_64k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    transposed_128k:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_above: null
    inner_long:
      config: {method: flat, BLOCK: 16384, num_warps: 8, STAGED_BYTES: 32768, STRIP: 1}
      native_above: null
    outer_long:
      config: {method: strips, BLOCK: 512, num_warps: 4, STAGED_BYTES: 32768, STRIP: 64}
      native_below: 8192100
      native_above: null
    transposed_long:
      config: {method: flat, BLOCK: 1024, num_warps: 8, STAGED_BYTES: 32768, STRIP: 16}
      native_below: 8192100
      native_above: null
  moe_sum:
    top2:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      native_below: 0
      native_above: null
    top4:
      config: {BLOCK: 256, num_warps: 8, evict_first: true}
      native_below: 0
      native_above: null
    top8:
      config: {BLOCK: 256, num_warps: 8, evict_first: true}
      native_below: 0
      native_above: null
    any_k:
      config: {BLOCK: 128, num_warps: 4, evict_first: true}
      native_below: 0
      native_above: null
    strided:
      config: {BLOCK: 1024, num_warps: 4, evict_first: true}
      native_below: 0
      native_above: null
    routed:
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      native_below: 0
      native_above: null
