# PolarQuant at 5 bits, as published for Qwen3.5-9B.
format: polar
method: rtn
bits: 5
group_size: 128
overrides:
  embedding: 5
  head: 5
  router: 16
