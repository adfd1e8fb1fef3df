# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  moe_route: &router
    any: {config: {BLOCK: 16384}}
  moe_route_backward: *router
  moe_decode:
    any: {config: {ROWS: 128, COLUMNS: 256}}
  moe_glu_backward:
    short_rows: &tiles {config: {BLOCK: 131072, ROWS: 128}}
    long_rows: *tiles
    unaligned: *tiles
