# moe_sum, moe_permute and the two that undo it are from `opreg tune`, as is moe_sort's `any`. The
# rest is from sweeps over the benchmark cases.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  moe_route:
    any: {config: {BLOCK: 1024, num_warps: 2}}
  moe_route_backward:
    any: {config: {BLOCK: 1024, num_warps: 1}}
  moe_decode:
    any: {config: {ROWS: 2, COLUMNS: 256, num_warps: 1}}
  moe_glu_backward:
    short_rows: {config: {BLOCK: 1024, ROWS: 128, num_warps: 4}}
    long_rows: {config: {BLOCK: 256, ROWS: 128, num_warps: 1}}
    unaligned: {config: {BLOCK: 512, ROWS: 128, num_warps: 2}}
  moe_permute:
    short_rows: &short_rows {config: {BLOCK: 1024, ROWS: 128, num_warps: 2}}
    long_rows: *short_rows
    unaligned: {config: {BLOCK: 512, ROWS: 128, num_warps: 4}}
  moe_sort:
    few_experts: &few_experts {config: {BLOCK: 128, num_warps: 4}}
    any: *few_experts
  moe_unpermute:
    short_rows: {config: {BLOCK: 1024, ROWS: 128, num_warps: 4}}
    long_rows: {config: {BLOCK: 2048, ROWS: 128, num_warps: 4}}
    unaligned: {config: {BLOCK: 512, ROWS: 128, num_warps: 4}}
  moe_unpermute_backward:
    short_rows: {config: {BLOCK: 1024, ROWS: 128, num_warps: 2}}
    long_rows: {config: {BLOCK: 1024, ROWS: 128, num_warps: 4}}
    unaligned: {config: {BLOCK: 512, ROWS: 128, num_warps: 4}}
  moe_sum:
    top2: &top2 {config: {BLOCK: 512, num_warps: 4, evict_first: false}}
    top4: &top4 {config: {BLOCK: 256, num_warps: 8, evict_first: true}}
    top8: *top4
    any_k: {config: {BLOCK: 128, num_warps: 4, evict_first: true}}
    strided: {config: {BLOCK: 1024, num_warps: 4, evict_first: true}}
    routed: *top2
