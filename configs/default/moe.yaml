# For any card, measured on none. BLOCK counts the elements in a tile.
version: 2
ops:
  moe_route: &moe_route
    any:
      config: {BLOCK: 1024, num_warps: 4}
      candidates: [{BLOCK: [512, 2048]}, {BLOCK: [512, 1024], num_warps: 1}]
  moe_route_backward: *moe_route
  moe_decode:
    any:
      config: {ROWS: 4, COLUMNS: 512, num_warps: 4}
      candidates:
        - {ROWS: [4, 8], COLUMNS: 256}
        - {ROWS: 2, COLUMNS: 256, num_warps: 1}
  moe_glu_backward:
    "*":
      config: {BLOCK: 512, ROWS: 128, num_warps: 2}
      candidates: [{BLOCK: 1024, num_warps: 4}, {BLOCK: 256, num_warps: 1}]
  # Here BLOCK counts 16-byte units, except in `strided`.
  moe_sum:
    "*":
      config: {BLOCK: 256, num_warps: 4, evict_first: false}
      candidates:
        - {BLOCK: [128, 256, 512], num_warps: 4, evict_first: [false, true]}
        - {BLOCK: [256, 512, 1024], num_warps: 8, evict_first: [false, true]}
    strided:
      config: {BLOCK: 1024}
      candidates: [{BLOCK: [256, 512, 1024, 2048], num_warps: [4, 8], evict_first: [false, true]}]
  moe_sort:
    "*": {config: {BLOCK: 128, num_warps: 4}}
    few_experts:
      candidates: [{BLOCK: [128, 256], num_warps: 8}, {BLOCK: 64, num_warps: 2}]
    any:
      candidates: [{BLOCK: 32, num_warps: 1}]
  moe_permute: &moe_permute
    "*": {config: {BLOCK: 1024, ROWS: 128}}
    short_rows: &short_rows
      config: {num_warps: 2}
      candidates: [{BLOCK: [1024, 2048, 4096], num_warps: 4}, {BLOCK: 512}]
    long_rows: *short_rows
    unaligned:
      config: {num_warps: 4}
      candidates: [{BLOCK: [512, 2048]}]
  moe_unpermute: *moe_permute
  moe_unpermute_backward: *moe_permute
  routed_experts:
    "*":
      config:
        COLUMNS: 16
        DEPTH: 256
        SPLIT: 4
        num_warps: 4
        num_stages: 4
        DOWN_COLUMNS: 16
        DOWN_DEPTH: 512
        down_stages: 3
        lead: 65536
      candidates: [{DOWN_COLUMNS: [16, 32], DOWN_DEPTH: [512, 1024]}, {DEPTH: 512, num_stages: 3}]
