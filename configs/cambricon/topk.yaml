# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
backend: cambricon
ops:
  topk:
    router: &rows
      config: {BLOCK: 8192}
      candidates: [{BLOCK: [2048, 4096, 8192]}]
    long: *rows
    outer: *rows
