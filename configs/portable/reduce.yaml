# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  reduce:
    short: &inner
      config: {BLOCK: 16384, WIDTH: 16384, TASKS_PER_CORE: 4}
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 16384, WIDTH: 256, TASKS_PER_CORE: 4}
    outer: *outer
    narrow: *outer
