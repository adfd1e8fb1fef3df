version: 1
backend: acme
ops:
  moe_sum:
    top2:
      config: {BLOCK: 64}
