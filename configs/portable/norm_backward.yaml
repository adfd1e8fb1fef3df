# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  norm_backward:
    short: &rows
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4}
    long: *rows
