# A scan along memory compiles to a scalar loop.
version: 1
backend: ascend
ops:
  cumsum:
    short: &inner {measure_first: true}
    medium: *inner
    long: *inner
    single: *inner
