# Nobody has measured these. A tile of rows that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  fused_norm:
    short: &rows
      config: {BLOCK: 8192, WIDTH: 8192}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    long: *rows
  fused_norm_backward:
    short: &summing
      config: {BLOCK: 8192, WIDTH: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    long: *summing
  glu:
    any: *rows
  rotation:
    plain: &turning
      config: {BLOCK: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096]}]
    normed: *turning
    summing: *turning
