# Starting points for any card, measured on none. docs/fused.md explains the settings.
version: 1
ops:
  moe_route: &router
    any:
      config: {BLOCK: 1024, num_warps: 4}
      candidates: [{BLOCK: [512, 2048]}, {BLOCK: [512, 1024], num_warps: 1}]
  moe_route_backward: *router
  moe_decode:
    any:
      config: {ROWS: 4, COLUMNS: 512, num_warps: 4}
      candidates: [{ROWS: [4, 8], COLUMNS: 256}, {ROWS: 2, COLUMNS: 256, num_warps: 1}]
  moe_glu_backward:
    short_rows: &tiles
      config: {BLOCK: 512, ROWS: 128, num_warps: 2}
      candidates: [{BLOCK: 1024, num_warps: 4}, {BLOCK: 256, num_warps: 1}]
    long_rows: *tiles
    unaligned: *tiles
