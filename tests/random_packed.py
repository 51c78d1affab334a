"""Random packed weights, each beside the float64 matrix that it stands for."""

import torch

from axquant_hf.packed import Band, pack_bits

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def random_band(shape, bits, group=64, scales=torch.bfloat16, biases=torch.bfloat16, table=False, device="cpu"):
    """`scales` and `biases` are types. The matrix is computed from the codes before they are packed."""
    codes, groups = torch.randint(2**bits, shape), (*shape[:-1], shape[-1] // group)
    levels = torch.randn(2**bits) * 2**bits / 4 if table else None
    scale = (torch.randn(groups) / 2**bits).to(scales)
    bias = None if biases is None else (torch.randn(groups) / 2).to(biases)
    matrix = (levels[codes] if table else codes).double() * scale.double().repeat_interleave(group, -1)
    if bias is not None:
        matrix += bias.double().repeat_interleave(group, -1)
    tensors = pack_bits(codes, bits).view(torch.int32), scale, bias, levels
    return Band(*(None if tensor is None else tensor.to(device) for tensor in tensors), bits, group), matrix


def product(x, matrix, experts=None):
    x = x.cpu().double()
    return x @ matrix.T if experts is None else (matrix[experts.cpu()] @ x[..., None])[..., 0]


def assert_near(actual, expected, tolerance=None):
    """Row by row, so that one wrong token cannot hide among many."""
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected.cpu().double()).norm(dim=-1)
    size = expected.cpu().double().norm(dim=-1)
    assert (error <= (tolerance or TOLERANCE[actual.dtype]) * size.maximum(size.mean())).all(), (error / size).max()


def metal_or_cpu():
    try:  # hosted macOS runners report Metal, and then fail to allocate on it
        return torch.ones(1, device="mps").add(1).device
    except (RuntimeError, AssertionError):
        return torch.device("cpu")
