# Nobody has measured these. A core reads a row from any address, so the long classes are alike.
version: 1
ops:
  cross_entropy:
    short:
      config: {BLOCK: 2048, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [512, 1024]}]
    aligned: &long
      config: {BLOCK: 4096, TASKS_PER_CORE: 1}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
    skewed: *long
    shifted: *long
  rescale:
    any:
      config: {BLOCK: 4096}
      candidates: [{BLOCK: [1024, 2048, 4096]}]
