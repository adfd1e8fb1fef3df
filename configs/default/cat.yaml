# Starting points for any card, measured on none. BLOCK counts 16-byte units, or elements in the
# flat `unaligned` classes. In the `many` classes, native_below is the size of an average input:
# each new list is planned in Python, at about 2 µs an input. Elsewhere it is that of the result.
version: 1
ops:
  cat:
    aligned: &vectors
      native_below: 4194304
      config: {BLOCK: 512, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [256, 512, 1024], num_warps: [4, 8], evict_first: [false, true]}
    converted: *vectors
    many: {<<: *vectors, native_below: 1048576}
    many_strided: {<<: *vectors, native_below: 524288}
    many_converted: {<<: *vectors, native_below: 524288}
    unaligned: &elements
      native_below: 4194304
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [1024, 2048, 4096], num_warps: [4, 8], evict_first: [false, true]}
    many_unaligned: {<<: *elements, native_below: 524288}
    transposed:
      native_below: 2097152
      config: {TILE_BYTES: 16384, TILE_ROWS: 64, num_warps: 8}
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [64, 128], num_warps: [4, 8]}
        - {TILE_BYTES: 32768, TILE_ROWS: [64, 128], num_warps: [8, 16]}
    transposed_unaligned:
      native_below: 2097152
      config: {TILE_BYTES: 8192, TILE_ROWS: 64, num_warps: 4}
      candidates:
        - {TILE_BYTES: [8192, 16384], TILE_ROWS: [16, 32, 64], num_warps: [4, 8]}
        - {TILE_BYTES: 32768, TILE_ROWS: [32, 64], num_warps: [8, 16]}
