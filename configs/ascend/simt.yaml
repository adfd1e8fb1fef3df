# For the chips that can also run a kernel as threads (SIMT). Nobody has measured these.
# Without multibuffer is the vendor's default on them.
version: 2
backend: ascend
device: [Ascend910_95, Ascend950]
ops:
  moe_sum:
    top2: {config: {multibuffer: false}}
    any_k: {config: {multibuffer: false}}
    strided: {config: {multibuffer: false}}
  cat:
    "*": {config: {multibuffer: false}}
  gather:
    rows: {config: {multibuffer: false}}
    lines: {config: {multibuffer: false}}
    elements:
      config:
        {multibuffer: false, num_warps: 32, shared_mem_dynamic_size: 120 KiB,
         enable_simt_reorder_instruction: false}
      candidates:
        - BLOCK_SIZE: [256, 512]
          num_warps: [8, 16, 32]
          shared_mem_dynamic_size: [120 KiB, 216 KiB]
          enable_simt_reorder_instruction: [false, true]
