# Nobody has measured these. A tile that would overflow a core's buffer is cut down to fit.
version: 1
ops:
  topk:
    router: &rows
      config: {BLOCK: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    long: *rows
    outer: *rows
