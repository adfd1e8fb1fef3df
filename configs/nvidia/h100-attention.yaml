# From sweeps over padded, packed, causal and decoding calls in bf16.
version: 2
backend: nvidia
device: NVIDIA H100 80GB HBM3
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-31'}
ops:
  attention: &forward
    plain_64: &forward_64 {config: {num_stages: 3, REGISTERS: 128}}
    masked_64: *forward_64
    plain_128: &forward_128 {config: {num_stages: 3}}
    masked_128: *forward_128
    decode: {config: {num_stages: 3, TASKS_PER_CORE: 1}}
  attention_backward: &backward
    plain_64: &backward_64
      config:
        {ROWS: 128, num_warps: 8, num_stages: 3, REGISTERS: 128, keys_ROWS: 64, keys_num_stages: 3}
    masked_64: *backward_64
    plain_128: &backward_128 {config: {keys_num_stages: 3}}
    masked_128: *backward_128
  sdpa: *forward
  sdpa_backward: *backward
