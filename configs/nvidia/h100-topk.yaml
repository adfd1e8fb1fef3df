# From sweeps of each class's configs over the benchmark cases. The thresholds are estimates from
# those timings.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  topk:
    router:
      config: {BLOCK: 2048, num_warps: 4, evict_first: true}
      native_below: 524288
    long:
      config: {BLOCK: 2048, num_warps: 4, evict_first: true}
      native_below: 61440
    outer:
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
      native_below: 1048576
