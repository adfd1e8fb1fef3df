# Where the H100's files, which serve this card too, do less well on it.
version: 2
backend: nvidia
device: NVIDIA H200
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-31'}
ops:
  # Its faster memory needs more loads under way.
  matmul:
    thin_1: {config: {DEPTH: 1024, num_stages: 4}}
  # 6% behind on odd rows in bf16.
  log_softmax_backward:
    long: {use: native}
