# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  topk:
    router: &rows
      config: {BLOCK: 16384}
    long: *rows
    outer: *rows
