# Nobody has measured these. A tile of rows that would overflow a core's buffer is cut down to fit.
version: 1
ops:
  fused_norm:
    short: &rows
      config: {BLOCK: 4096, WIDTH: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long: *rows
  fused_norm_backward:
    short: &summing
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long: *summing
  glu:
    any: *rows
  rotation:
    plain: &turning
      config: {BLOCK: 2048, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048]}]
    normed: *turning
    summing: *turning
