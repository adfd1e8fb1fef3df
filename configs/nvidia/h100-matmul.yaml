# From sweeps over the projections of 1B to 70B models, and over Qwen3-30B-A3B's experts.
# The lower thresholds are the defaults': under them a kernel is not worth compiling. The upper
# ones are estimates: with 16 rows, cuBLAS is level at 128 MiB.
version: 2
backend: nvidia
device: [NVIDIA H100 80GB HBM3, NVIDIA H200]
architecture: sm_90
measured: {torch: 2.11.0+cu130, triton: 3.6.0, date: '2026-12-31'}
ops:
  matmul:
    thin_8:
      use: kernel
      config: &thin {COLUMNS: 16, DEPTH: 512, SPLIT: 4, num_stages: 5, ahead: 1024, lead: 2048}
    thin_1:
      use: kernel
      config: *thin
    thin_8_short:
      use: kernel
      config: {<<: *thin, num_stages: 3}
    thin_16:
      use: kernel
      native_above: 160 MiB
      config: {<<: *thin, num_stages: 4, ahead: 2048}
    thin_16_wide:
      use: kernel
      native_above: 160 MiB
      config: {<<: *thin, COLUMNS: 32, DEPTH: 256, SPLIT: 1, ahead: 1536}
    large:
      config: &persistent
        ROWS: 128
        COLUMNS: 256
        DEPTH: 64
        PARTS: 2
        per_core: 1
        descriptors: all
        flatten: true
        num_warps: 8
        num_stages: 4
    medium:
      config: {<<: *persistent, ROWS: 64, num_warps: 4, num_stages: 5}
    small:
      config: {<<: *persistent, ROWS: 64, COLUMNS: 128, DEPTH: 128, PARTS: 1, num_warps: 4}
    tiny:
      config: {ROWS: 64, COLUMNS: 64, DEPTH: 128, num_warps: 4, num_stages: 6}
    least:
      config: {ROWS: 64, COLUMNS: 32, DEPTH: 256, num_warps: 4, num_stages: 4}
  grouped_mm:
    rows: &grouped
      use: kernel
      config: *persistent
    outer: *grouped
    rows_back:
      use: kernel
      config: {<<: *persistent, STACK: 4}
    gated:
      use: kernel
      config: {<<: *persistent, PARTS: 1, descriptors: inputs}
  # Swept on the H200, over Llama-3.2-1B's layers at a rank of 16.
  lora:
    add:
      config: {DEPTH: 256, num_stages: 4}
    gradients:
      config: {THIN: 64, DEPTH: 256}
