# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  norm_backward:
    short: &rows
      config: {BLOCK: 8192, WIDTH: 8192, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    long: *rows
