# Starting points for any card, measured on none. docs/reductions.md explains the settings.
version: 1
ops:
  topk:
    router: &short
      config: {BLOCK: 1024, num_warps: 4}
      native_below: 65536
      candidates: [{BLOCK: [1024, 2048], num_warps: [1, 2, 4]}]
    long: &long
      config: {BLOCK: 4096, num_warps: 4}
      native_below: 65536
      candidates: [{BLOCK: [2048, 4096, 8192], num_warps: [4, 8]}]
    outer: {<<: *long, measure_first: true}
