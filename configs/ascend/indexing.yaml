# A call that checks indices waits for its kernel, so it must be large to pay. The size is a guess.
version: 1
backend: ascend
ops:
  indexing:
    take_rows: &rows {native_below: 16777216}
    put_rows: *rows
    atomic_rows: *rows
    take_slices: *rows
