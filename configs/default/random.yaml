# For any card, measured on none. Unless forced, these ops stay native whatever a config says, as
# their kernels draw other numbers than PyTorch's.
version: 2
ops:
  random: &unmeasured
    any: {use: native, config: {BLOCK: 1024}, candidates: [{BLOCK: [512, 2048]}]}
  multinomial: *unmeasured
