# Large blocks, for the interpreter. Not measured.
version: 1
backend: portable
ops:
  cross_entropy:
    short: {config: {BLOCK: 2048, TASKS_PER_CORE: 1}}
    aligned: &long {config: {BLOCK: 32768, TASKS_PER_CORE: 1}}
    skewed: *long
    shifted: *long
  rescale:
    any: {config: {BLOCK: 131072}}
