# For the chips that can also run a kernel as threads (SIMT). Nobody has measured these.
version: 1
backend: ascend
device: [Ascend910_95, Ascend950]
ops:
  moe_sum:
    top2: &single {config: {multibuffer: false}} # the vendor's default on these chips
    any_k: *single
    strided: *single
  cat:
    adjacent: *single
    converted: *single
    strided: *single
  gather:
    rows: *single
    lines: *single
    elements:
      config:
        multibuffer: false
        num_warps: 32
        shared_mem_dynamic_size: 122880
        enable_simt_reorder_instruction: false
      candidates:
        - BLOCK_SIZE: [256, 512]
          num_warps: [8, 16, 32]
          shared_mem_dynamic_size: [122880, 221184] # 120 and 216 KiB
          enable_simt_reorder_instruction: [false, true]
