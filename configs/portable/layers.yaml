# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  fused_norm:
    short: &rows
      config: {BLOCK: 16384, WIDTH: 16384}
    long: *rows
  fused_norm_backward:
    short: &summing
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 1}
    long: *summing
  glu:
    any: *rows
  rotation:
    plain: &turning
      config: {BLOCK: 16384, TASKS_PER_CORE: 1}
    normed: *turning
    summing: *turning
