# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
ops:
  reduce:
    short: &inner
      config: {BLOCK: 4096, WIDTH: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    medium: *inner
    long: *inner
    outer_short: &outer
      config: {BLOCK: 4096, WIDTH: 256, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    outer: *outer
    narrow: *outer
