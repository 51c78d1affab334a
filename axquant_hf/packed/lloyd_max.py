"""Lloyd-Max levels for the standard normal distribution."""

from functools import cache

import torch
from torch import Tensor


def cell_means(edges: Tensor) -> Tensor:
    """The mean of N(0, 1) between each pair of neighbouring edges."""
    density = (-edges.square() / 2).exp() / (2 * torch.pi) ** 0.5
    return -density.diff() / torch.special.ndtr(edges).diff()


def lloyd_step(levels: Tensor) -> Tensor:
    """Move each level to the mean of the values nearest to it."""
    # Far enough to be infinite in float64, and finite so that the step has a derivative.
    outer = levels.new_tensor([30.0])
    return cell_means(torch.cat([-outer, (levels[1:] + levels[:-1]) / 2, outer]))


@cache
@torch.inference_mode(False)
def centroids(bits: int) -> Tensor:
    """The `2**bits` converged levels, ascending, as float32 on the CPU."""
    quantiles = (torch.arange(2**bits, dtype=torch.float64, device="cpu") + 0.5) / 2**bits
    levels = torch.special.ndtri(quantiles) * 3**0.5  # the optimum as the levels grow many
    # Plain iteration needs about 4**bits rounds; Newton's method on the fixed point needs a handful.
    identity = torch.eye(len(levels), dtype=torch.float64, device="cpu")
    for _ in range(6):
        moved = lloyd_step(levels)
        jacobian = torch.stack([(lloyd_step(levels + 1e-6 * unit) - moved) / 1e-6 for unit in identity], 1)
        levels = levels + torch.linalg.solve(identity - jacobian, moved - levels)
    return ((levels - levels.flip(0)) / 2).float()


@cache
@torch.inference_mode(False)
def unconverged_centroids(bits: int) -> Tensor:
    """The table of a PolarQuant checkpoint that stores none: 100 rounds, from equal cells on [-4, 4]."""
    edges = torch.linspace(-4, 4, 2**bits + 1, dtype=torch.float64, device="cpu")
    levels = (edges[1:] + edges[:-1]) / 2
    for _ in range(100):
        levels = lloyd_step(levels)
    return levels.float()
