# For any card, measured on none. These kernels are for chips that have none of their own.
version: 2
ops:
  sort:
    any: {use: native, config: {BLOCK: 128}, candidates: [{BLOCK: [256, 512]}]}
  isin:
    any: {use: native, config: {BLOCK: 1024}, candidates: [{BLOCK: [256, 512]}]}
  histc:
    any: {use: native, config: {BLOCK: 256}, candidates: [{BLOCK: [128, 512]}]}
