# From sweeps over padded, packed, causal and decoding calls. Whether each class wins was timed on
# large calls, and the sizes under which they go native are the defaults.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-31'}
ops:
  attention: &forward
    "*": {config: {num_stages: 3}, measured: config}
    plain_64: {config: {REGISTERS: 128}}
    masked_64: {config: {REGISTERS: 168}}
    plain_wide: {config: {num_stages: 2}}
    masked_wide: {config: {num_stages: 2}, use: kernel}
    decode: {use: kernel}
  attention_step:  # swept on the H200 alone
    decode: {config: {num_stages: 3, LEAST_SPLIT: 1, AHEAD: 64}, measured: config}
  attention_backward: &backward
    "*": {config: {num_stages: 3, keys_num_stages: 3}, measured: config}
    plain_64: {config: {KEYS: 64, REGISTERS: 168, keys_REGISTERS: 168}}
    plain_128:
      config: {ROWS: 128, KEYS: 64, num_warps: 8, keys_ROWS: 64, keys_KEYS: 128, keys_num_warps: 8}
    masked_64: {config: {REGISTERS: 128, keys_ROWS: 64}}
    plain_wide: {config: {ROWS: 64, num_stages: 2, keys_num_stages: 1}}
    masked_wide: {config: {ROWS: 64, num_stages: 2, keys_num_stages: 1}, use: kernel}
  sdpa: *forward
  sdpa_backward: *backward
  # cuDNN keeps the calls with nothing to skip, and these two lose them.
  flash_attention: &plain {plain_64: {use: kernel}, plain_128: {use: kernel}}
  flash_attention_backward: *plain
  efficient_attention: &efficient {<<: *plain, biased: {use: kernel}}
  efficient_attention_backward: *efficient
