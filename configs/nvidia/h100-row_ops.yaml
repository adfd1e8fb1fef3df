# Written by `opreg tune`.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  merge_rows:
    short_rows:
      config: {BLOCK: 1024, ROWS: 64, CHUNK: 16, UNROLL: 4, num_warps: 4}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 1024, ROWS: 64, CHUNK: 32, UNROLL: 8, num_warps: 4}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 512, ROWS: 32, CHUNK: 16, UNROLL: 4, num_warps: 4}
      native_below: 0
      native_above: null
  moe_permute:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
  moe_sort:
    few_experts: # from a sweep by hand
      config: {BLOCK: 128, num_warps: 4}
      native_below: 0
      native_above: null
    any:
      config: {BLOCK: 128, num_warps: 4}
      native_below: 0
      native_above: null
  moe_unpermute:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
  moe_unpermute_backward:
    short_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 2}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 1024, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 512, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
  take_rows:
    short_rows:
      config: {BLOCK: 4096, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    long_rows:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
    unaligned:
      config: {BLOCK: 2048, ROWS: 128, num_warps: 4}
      native_below: 0
      native_above: null
