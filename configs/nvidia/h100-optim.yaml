# From sweeps over the parameters of Qwen2.5-0.5B in bf16, and of GPT-2 and ResNet-50 in fp32.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-31'}
ops:
  adam:
    any: {config: {BLOCK: 2048, STEPS: 1, num_warps: 8}, measured: config}
  foreach_norm:
    any: {config: {BLOCK: 1024, STEPS: 16, num_warps: 4}, measured: config}
  foreach_mul_:
    any: {config: {BLOCK: 8192, STEPS: 1, num_warps: 8}, measured: config}
