# From sweeps of each class's configs over 128 to 32,768 rows of 1,000 to 262,144 classes.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-25'}
ops:
  cross_entropy:
    short: {config: {BLOCK: 1024, num_warps: 1}}
    aligned: &aligned {config: {BLOCK: 8192, num_warps: 8, TASKS_PER_CORE: 32, evict_first: true}}
    skewed: *aligned
    shifted: {config: {BLOCK: 4096, num_warps: 4}}
  cross_entropy_backward:
    aligned: &cross_entropy_backward_aligned
      config: {BLOCK: 2048, num_warps: 4, evict_first: false}
    skewed: *cross_entropy_backward_aligned
  score_logits_backward:
    aligned: *cross_entropy_backward_aligned
    skewed: *cross_entropy_backward_aligned
  rescale:
    any: {config: {BLOCK: 16384, num_warps: 8}}
