# AXQuant's 6-bit policy, as published for Qwen3.5-397B-A17B.
format: affine
method: rtn
bits: 6
group_size: 64
overrides:
  embedding: 8
  router: 8
  head: 16
