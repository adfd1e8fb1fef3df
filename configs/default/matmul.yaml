# Starting points for any card, measured on none. docs/matmul.md explains the settings.
version: 2
ops:
  matmul:
    "*":
      use: native
      config:
        <<: &tiles
          ROWS: 64
          COLUMNS: 64
          DEPTH: 64
          PARTS: 1
          STACK: 16
          per_core: 0
          descriptors: none
          flatten: false
          num_warps: 4
          num_stages: 3
        SPLIT: 1
        fixed_order: false
        ahead: 0
        lead: 0
      candidates: [{num_stages: [2, 4]}, {DEPTH: [32, 64], num_warps: 8}]
    thin_8: &thin
      config: {ROWS: 16, COLUMNS: 32, DEPTH: 128}
      native_below: 4 MiB
      candidates:
        - {COLUMNS: 16, DEPTH: [256, 512], SPLIT: 4, num_stages: [3, 4]}
        - {COLUMNS: [32, 64], DEPTH: 256, SPLIT: 1}
    thin_1: *thin
    thin_8_short: *thin
    thin_16: *thin
    thin_16_wide: *thin
    large:
      config: {ROWS: 128, COLUMNS: 128, DEPTH: 32}
    medium:
      config: {COLUMNS: 128}
    least:
      config: {COLUMNS: 32}
    unaligned:
      config: {DEPTH: 32, num_stages: 2}
    fp32:
      config: {DEPTH: 16}
  grouped_mm:
    "*":
      use: native
      native_below: 32 MiB
      config: {<<: *tiles, ROWS: 128, COLUMNS: 128, DEPTH: 32, STACK: 8}
      candidates: [{ROWS: [64, 128], DEPTH: 64}, {COLUMNS: 256, num_warps: 8}]
    other:
      config: {ROWS: 64, COLUMNS: 64, DEPTH: 16}
      candidates: [{DEPTH: 32}]
  thin_linear:
    "*":
      config:
        COLUMNS: 16
        LOW_COLUMNS: 8
        UP_COLUMNS: 64
        DEPTH: 512
        SPLIT: 4
        num_warps: 4
        num_stages: 3
        ahead: 1024
        lead: 2048
      candidates: [{num_stages: [4, 6]}, {COLUMNS: 32, DEPTH: 256, SPLIT: [1, 4], num_stages: 4}]
    some: &wider {config: {COLUMNS: 32, DEPTH: 256, SPLIT: 1}}
    some_narrow: *wider
    one_unsplit: *wider
    some_deep: {config: {DEPTH: 256}}
    many: &many
      use: native
      # For Blackwell, Triton cannot compile a loop over tiles this large that signals.
      config: {COLUMNS: 64, DEPTH: 64, SPLIT: 1, lead: 0}
      candidates: [{DEPTH: 128, num_stages: [3, 5]}, {COLUMNS: 128}]
    many_deep: *many
  lora:
    "*":
      config: {THIN: 32, DEPTH: 128, num_stages: 3, ROWS: 64, COLUMNS: 128, num_warps: 4}
      candidates: [{THIN: [16, 64], DEPTH: 256}, {ROWS: [32, 128], COLUMNS: [64, 256]}]
