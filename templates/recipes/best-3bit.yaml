# The size of 3 bits in groups of 64, in the format that MLX also runs, with each projection's width chosen by measurement.
# The budget covers only the blocks, so that a vision tower or a large vocabulary takes no bits from them.
format: affine
method: gptq
bits: 3
group_size: 64
nominal_bpw: 3.15625  # 3 + 10/64
candidates: [{bits: 2}, {bits: 3}, {bits: 4}, {bits: 5}, {bits: 6}, {bits: 8}]
