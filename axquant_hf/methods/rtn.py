"""Round to nearest, after a search for each group's range. It needs no data, and holds one tensor at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..packed import Grid, PackedWeight, Weight
from ..packed.weight import is_finite
from .job import Cost, Job, Method, Piece

# Weights in one step of the search: on a CPU its temporaries stay in cache, and on a GPU launches stay few.
_CHUNK = {"cpu": 2**17}
_SECONDS_PER_WEIGHT = {"cpu": 3e-8}


@dataclass
class Distortion:
    """Sums of squares, from which a block's accuracy follows."""

    error: float = 0.0
    signal: float = 0.0

    @property
    def accuracy(self) -> float | None:
        return 1 - (self.error / self.signal) ** 0.5 if self.signal else None


def importance(groups: Tensor) -> Tensor:
    """Without data, large weights are the best guess at those that matter. Plain squared error clips them."""
    squares = groups.square()
    return squares.div_(squares.mean(-1, keepdim=True).clamp_min_(1e-30)).add_(1)


def round_to_nearest(
    weight: Tensor, grid: Grid, device: torch.device, distortion: Distortion | None = None
) -> PackedWeight:
    """Pack `[..., out, in]`, working on `device`. The result is on the CPU."""
    in_features = weight.shape[-1]
    step = max(1, _CHUNK.get(device.type, 2**25) // in_features)
    packed: dict[str, Tensor] = {}
    rows, done = weight.reshape(-1, in_features), 0
    for chunk in rows.split(step):
        groups = grid.transform(chunk.to(device).float().contiguous()).unflatten(-1, (-1, grid.group_size))
        scales, biases = grid.fit(groups, importance(groups) if not grid.rotation else groups.new_ones(1))
        codes = grid.encode(groups, scales, biases)
        if distortion is not None:
            distortion.error += grid.decode(codes, scales, biases).sub_(groups).square_().sum().item()
            distortion.signal += groups.square().sum().item()
        part = grid.pack(codes, scales, biases, in_features)
        for name, tensor in part.tensors().items():
            if name == "levels":
                packed[name] = tensor.cpu()
                continue
            if name not in packed:
                packed[name] = tensor.new_empty(*weight.shape[:-1], tensor.shape[-1], device="cpu")
            packed[name].view(len(rows), -1)[done : done + len(chunk)] = tensor
        done += len(chunk)
    return part.with_tensors(packed)


def read_finite(job: Job, name: str) -> Tensor:
    """A float weight of the source, in its module's own orientation."""
    weight = job.source.read_float(name)
    if job.grid_of(name) and not is_finite(weight):
        raise ValueError(f"{name} holds NaN or infinity, so it cannot be quantized")
    return weight


def round_unit(job: Job, unit: str) -> Piece:
    distortion = Distortion()
    weights: dict[str, Weight] = {}
    for name in job.source.units[unit]:
        job.monitor.check()
        weights[name] = weight = read_finite(job, name)
        if grid := job.grid_of(name):
            weights[name] = round_to_nearest(job.source.orient(name, weight), grid, job.device, distortion)
    return Piece(unit, weights, distortion.accuracy)


def run(job: Job) -> Iterator[Piece]:
    for unit in job.monitor.track("Rounding", job.pending()):
        yield round_unit(job, unit)


def cost(job: Job) -> Cost:
    anatomy, itemsize = job.source.anatomy, job.source.dtype.itemsize
    sizes = [[anatomy.shapes[name].numel() for name in job.source.units[unit]] for unit in job.pending()]
    seconds = sum(map(sum, sizes)) * _SECONDS_PER_WEIGHT.get(job.device.type, 1e-9)
    # A unit once packed, and its largest tensor in float: three times, for fused experts and a transposed copy.
    return Cost(seconds, max((sum(unit) + 3 * itemsize * max(unit) for unit in sizes), default=0))


RTN = Method(run, cost)
