# Nobody has measured these. A chip's matrix unit may well beat `moe_decode`, so that waits.
version: 1
ops:
  moe_route: &router
    any:
      config: {BLOCK: 2048}
      candidates: [{BLOCK: [1024, 2048]}]
  moe_route_backward: *router
  moe_decode:
    any:
      measure_first: true
      config: {ROWS: 16, COLUMNS: 256}
      candidates: [{ROWS: 8, COLUMNS: 512}]
  moe_glu_backward:
    short_rows: &row
      config: {BLOCK: 2048, ROWS: 1}
      candidates: [{BLOCK: [1024, 2048]}]
    long_rows: *row
    unaligned: *row
