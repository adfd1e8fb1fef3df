# Nobody has measured these, and the native_below values are guesses. BLOCK counts elements, and is
# cut down where it would overflow a core's buffer. Such chips use no other classes of these ops.
version: 1
ops:
  moe_sum:
    top2: &rows
      config: {BLOCK: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    any_k: *rows
    strided: *rows
    routed: *rows
  gather:
    expanded: {<<: *rows, native_below: 1048576}
    sparse:
      measure_first: true # one transfer for each element
      config: {BLOCK: 512}
      candidates: [{BLOCK: [128, 256, 512]}]
  cat:
    # Each call uploads a table, so small ones go native. The size is that of an average input.
    aligned: &tiles
      config: {BLOCK: 16384}
      native_below: 1048576
      candidates: [{BLOCK: [4096, 8192, 16384]}]
    converted: *tiles
    unaligned: *tiles
