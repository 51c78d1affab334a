# The least damage that we measured at about 3.5 bits per weight in the format that MLX also runs.
format: affine
method: gptq
bits: 3
group_size: 64
