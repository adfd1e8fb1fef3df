# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  topk:
    router:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      native_below: 524288
      candidates:
        - {BLOCK: [1024, 2048], num_warps: 4}
        - {BLOCK: 512, num_warps: 1}
    long:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      native_below: 61440
      candidates:
        - {BLOCK: [2048, 4096], evict_first: [false, true]}
    outer:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      measure_first: true
      native_below: 1048576
      candidates:
        - {BLOCK: 1024, num_warps: [1, 4]}
