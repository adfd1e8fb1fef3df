# Where the H100's files, which serve this card too, do less well on it.
version: 2
backend: nvidia
device: NVIDIA H200
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-31'}
ops:
  # Its faster memory needs more loads under way.
  matmul:
    thin_1: {config: {num_stages: 6}}
    thin_8_short: {config: {ahead: 512}}
    thin_16: {config: {COLUMNS: 32, SPLIT: 1, num_stages: 5, ahead: 1024}}
    thin_16_wide:
      native_above: null
      config: {COLUMNS: 64, num_stages: 4, ahead: 1024, lead: 1024}
  # 6% behind on odd rows in bf16.
  log_softmax_backward:
    long: {use: native}
