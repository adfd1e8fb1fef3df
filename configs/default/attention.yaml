# For any card, measured on none. A tile is ROWS queries by KEYS keys. In the backward pass, the
# `keys_` settings are for the kernel that holds keys and walks the queries. Decoding takes twice
# KEYS for heads of 64.
version: 2
ops:
  # Those of `fused.attention`, whose only rival holds every score.
  attention: &forward
    "*": &every_forward
      config:
        {ROWS: 64, KEYS: 64, num_warps: 4, num_stages: 2, REGISTERS: 0, TASKS_PER_CORE: 2,
         fixed_order: false}
      candidates:
        - {ROWS: [64, 128], KEYS: [32, 64], num_warps: 4, num_stages: [2, 3]}
        - {ROWS: 128, KEYS: 64, num_warps: 8, num_stages: [2, 3], REGISTERS: [0, 128]}
    plain_wide: &wide_forward {config: {KEYS: 32}}
    masked_wide: *wide_forward
    decode:
      candidates: [{KEYS: [64, 128], num_stages: [2, 3], TASKS_PER_CORE: [1, 2]}]
  # A program takes at least LEAST_SPLIT tiles of keys, and asks early for the first AHEAD keys.
  attention_step:
    "*":
      config:
        {ROWS: 64, KEYS: 64, num_warps: 4, num_stages: 2, REGISTERS: 0, TASKS_PER_CORE: 2,
         fixed_order: false, LEAST_SPLIT: 2, AHEAD: 0}
      candidates: [{KEYS: [64, 128], num_stages: [2, 3], TASKS_PER_CORE: [1, 2]}]
  attention_backward: &backward
    "*": &every_backward
      config:
        {ROWS: 64, KEYS: 32, num_warps: 4, num_stages: 2, REGISTERS: 0,
         keys_ROWS: 32, keys_KEYS: 64, keys_num_warps: 4, keys_num_stages: 2, keys_REGISTERS: 0}
      candidates:
        - {ROWS: 128, KEYS: 64, num_warps: 8, num_stages: 3}
        - {num_stages: 3, keys_ROWS: [32, 64], keys_num_stages: 3}
    plain_wide: &wide_backward {config: {ROWS: 32, keys_KEYS: 32, num_stages: 1, keys_num_stages: 1}}
    masked_wide: *wide_backward
  # Those of `scaled_dot_product_attention`. On an H100, skipping a mask's tiles wins by far.
  sdpa:
    <<: *forward
    "*": {<<: *every_forward, use: native, native_below: 256 KiB}
    masked_64: {use: kernel}
    masked_128: {use: kernel}
  sdpa_backward:
    <<: *backward
    "*": {<<: *every_backward, use: native, native_below: 256 KiB}
    masked_64: {use: kernel}
    masked_128: {use: kernel}
  # cuDNN plans each new length for tens of milliseconds, and a cache has one at every token.
  cudnn_attention:
    "*": {native_below: 32 KiB}
    decode: {use: kernel}
  cudnn_attention_backward:
    "*": {native_below: 32 KiB}
