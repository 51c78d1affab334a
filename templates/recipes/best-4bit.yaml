# The least damage that we measured at about 4.5 bits per weight in the format that MLX also runs.
format: affine
method: gptq
bits: 4
group_size: 64
