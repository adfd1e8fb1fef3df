# Starting points for any card, measured on none. docs/matmul.md explains the settings.
version: 2
ops:
  matmul:
    "*":
      use: native
      config:
        ROWS: 64
        COLUMNS: 64
        DEPTH: 64
        PARTS: 1
        SPLIT: 1
        per_core: 0
        descriptors: none
        flatten: false
        fixed_order: false
        ahead: 0
        lead: 0
        num_warps: 4
        num_stages: 3
      candidates: [{num_stages: 2}]
    one_row: &thin
      config: {ROWS: 16, COLUMNS: 32, DEPTH: 128}
    thin: *thin
    few_rows:
      config: {ROWS: 32, DEPTH: 128}
    medium:
      config: {ROWS: 128}
    large:
      config: {ROWS: 128, COLUMNS: 128, DEPTH: 32}
    unaligned:
      config: {DEPTH: 32}
    fp32:
      config: {DEPTH: 16}
