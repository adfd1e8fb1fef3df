# For any card, measured on none. A tile is ROWS queries by KEYS keys. In the backward pass, the
# `keys_` settings are for the kernel that holds keys and walks the queries.
version: 2
ops:
  # Those of `fused.attention`, whose only rival holds every score.
  attention: &forward
    "*": &every_forward
      config:
        {ROWS: 64, KEYS: 64, num_warps: 4, num_stages: 2, REGISTERS: 0, TASKS_PER_CORE: 2,
         evict_first: false, fixed_order: false}
      candidates:
        - {ROWS: [64, 128], KEYS: [32, 64], num_warps: 4, num_stages: [2, 3]}
        - {ROWS: 128, KEYS: 64, num_warps: 8, num_stages: [2, 3], REGISTERS: [0, 128]}
    wide: {config: {KEYS: 32}}
    decode:
      candidates: [{KEYS: [64, 128], num_stages: [2, 3], TASKS_PER_CORE: [1, 2]}]
  attention_backward: &backward
    "*": &every_backward
      config:
        {ROWS: 64, KEYS: 64, num_warps: 4, num_stages: 2, REGISTERS: 0,
         keys_ROWS: 32, keys_KEYS: 64, keys_num_warps: 4, keys_num_stages: 2, keys_REGISTERS: 0}
      candidates:
        - {ROWS: 128, num_warps: 8, num_stages: 3}
        - {num_stages: 3, keys_ROWS: [32, 64], keys_num_stages: 3}
    wide: {config: {ROWS: 32, KEYS: 32, keys_KEYS: 32, num_stages: 1, keys_num_stages: 1}}
  # Those of `scaled_dot_product_attention`. On an H100, skipping a mask's tiles wins by far.
  sdpa:
    <<: *forward
    "*": {<<: *every_forward, use: native, native_below: 1 MiB}
    masked_64: {use: kernel}
    masked_128: {use: kernel}
  sdpa_backward:
    <<: *backward
    "*": {<<: *every_backward, use: native, native_below: 1 MiB}
    masked_64: {use: kernel}
    masked_128: {use: kernel}
