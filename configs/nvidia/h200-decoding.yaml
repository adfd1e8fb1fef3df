# From sweeps over graphs of whole layers of 0.6B to 8B models, and of Qwen3-30B-A3B, on an H200.
# The H100 has the same cores, and takes these unmeasured.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-31'}
ops:
  thin_linear:
    "*": {config: {LOW_COLUMNS: 4}}  # measured for 1 and 16 rows
    one: {config: {num_stages: 4}}
    one_short: {config: {COLUMNS: 32, ahead: 512}}
    one_narrow: {config: {num_stages: 6}}
    one_tiny: {config: {COLUMNS: 4, DEPTH: 2048, SPLIT: 8, num_warps: 8, ahead: 2048, lead: 4096}}
    one_unsplit: {config: {COLUMNS: 16, DEPTH: 2048, num_stages: 1, ahead: 2048}}
    few: {config: {num_stages: 5}}
    some: {config: {COLUMNS: 64, DEPTH: 128, num_stages: 5, lead: 1024}}
    some_narrow: {config: {DEPTH: 512, num_stages: 4}}
    some_deep: {config: {DEPTH: 1024, SPLIT: 8, num_warps: 8}}
    many: {use: kernel, config: &many {DEPTH: 128, num_stages: 6, ahead: 256, lead: 2048}}
    many_deep: {use: native, config: *many}
  routed_experts:
    one: {config: {DOWN_DEPTH: 2048}}
    several: {config: {DOWN_COLUMNS: 32, DOWN_DEPTH: 1024}}
