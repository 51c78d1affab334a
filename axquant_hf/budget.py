"""A bit budget: what each module may become, and the choice among those that meets `target_bpw` or `nominal_bpw`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil

import torch

from .assignment import assign
from .config import AXQuantConfig
from .formats import FORMATS
from .packed import Grid
from .planning import FLOAT_BITS, Anatomy, Precision, Site, resolve
from .planning.record import NOMINAL_STATISTICS
from .planning.solver import solve

# Without measurement: how much a weight of each role counts, beside one of a dense MLP.
_PRIOR = {"embedding": 4.0, "head": 4.0, "expert": 0.3, "attention": 1.2}


@dataclass(frozen=True)
class Budget:
    anatomy: Anatomy
    config: AXQuantConfig
    fixed: dict[str, Precision]
    menus: dict[str, list[Grid | None]]  # for each module that is free; `None` leaves it in float
    room: float  # for those modules together

    @classmethod
    def of(cls, anatomy: Anatomy, config: AXQuantConfig, extras: tuple[int, int] = (0, 0)) -> "Budget":
        """`extras` are the parameters and bytes of tensors that reach the files without being part of the model."""
        fixed = resolve(anatomy, config.bits, config.group_size, config.overrides)
        menus = {
            path: menu
            for path, site in anatomy.sites.items()
            if not fixed[path].pinned and _is_free(anatomy, config, site) and (menu := _menu(anatomy, config, site))
        }
        least = {path: min(menu, key=lambda grid: _size(anatomy, config, path, grid)) for path, menu in menus.items()}
        smallest = assign(anatomy, config, fixed | {path: _precision(grid) for path, grid in least.items()})
        if config.target_bpw:
            name, target, weights = "target_bpw", config.target_bpw, anatomy.parameters() + extras[0]
            used = 8.0 * (smallest.plan("", None, config).nbytes + extras[1])
        else:
            packed = {path: grid for path, grid in smallest.grids.items() if anatomy.sites[path].block is not None}
            name, target = "nominal_bpw", config.nominal_bpw or 0
            weights = sum(anatomy.sites[path].parameters for path in packed)
            used = sum(_size(anatomy, config, path, grid) for path, grid in packed.items())
        if used > target * weights:
            raise ValueError(
                f"{name} {target} is impossible: the smallest that this model takes in the {config.format} format, "
                f"with these overrides, is {ceil(used / weights * 1000) / 1000}"
            )
        taken = sum(_size(anatomy, config, path, grid) for path, grid in least.items())
        return cls(anatomy, config, fixed, menus, target * weights - used + taken)

    def prior(self) -> dict[str, list[float]]:
        """Guessed losses: a bit quarters the error, and a halved group lessens it by a fifth."""
        sites, heads = (
            self.anatomy.sites,
            {self.anatomy.owner(s.path) for s in self.anatomy.sites.values() if s.role == "head"},
        )
        losses = {}
        for path, menu in self.menus.items():
            is_lookup = sites[path].role == "embedding" and path not in heads
            weight = sites[path].parameters * (0.1 if is_lookup else _PRIOR.get(sites[path].role, 1.0))
            losses[path] = [weight * 4.0**-grid.bits * grid.group_size**0.3 if grid else 0.0 for grid in menu]
        return losses

    def choose(self, losses: Mapping[str, Sequence[float]]) -> list[int]:
        """An index into each of `menus`. Experts' gate and up rows, one tensor to Transformers, choose as one."""
        together = defaultdict(list)
        for path, menu in self.menus.items():
            together[self.anatomy.sites[path].fused_path, tuple(menu)].append(path)
        items = [
            [
                (len(paths) * _size(self.anatomy, self.config, paths[0], grid), sum(losses[p][index] for p in paths))
                for index, grid in enumerate(menu)
            ]
            for (_, menu), paths in together.items()
        ]
        solved = zip(together.values(), solve(items, self.room), strict=True)
        chosen = {path: index for paths, index in solved for path in paths}
        return [chosen[path] for path in self.menus]

    def precisions(self, choices: Sequence[int]) -> dict[str, Precision]:
        pairs = zip(self.menus.items(), choices, strict=True)
        return self.fixed | {path: _precision(menu[index]) for (path, menu), index in pairs}


def _is_free(anatomy: Anatomy, config: AXQuantConfig, site: Site) -> bool:
    """Routers keep their default: a changed choice of expert is a jump, which no gradient measures."""
    if site.block is not None:
        return site.role != "router" and site.kind != "embedding"
    is_vocabulary = (
        site.role == "head" or anatomy.model.get_submodule(site.path) is anatomy.model.get_input_embeddings()
    )
    return bool(config.target_bpw) and is_vocabulary and anatomy.owner(site.path) == site.path


def _menu(anatomy: Anatomy, config: AXQuantConfig, site: Site) -> list[Grid | None]:
    format, is_limited = FORMATS[config.format], config.candidates and site.block is not None
    asked = [(each["bits"], each.get("group_size", config.group_size)) for each in config.candidates or ()]
    dtype: torch.dtype = anatomy.model.config.dtype
    pairs = asked if is_limited else product(format.widths, format.group_sizes)
    found = (format.grid(site, Precision(*pair), dtype, config.symmetric) for pair in pairs)
    grids: list[Grid | None] = list(dict.fromkeys(grid for grid in found if not isinstance(grid, str)))
    return [*grids, None] if grids and config.target_bpw and not is_limited else grids


def _size(anatomy: Anatomy, config: AXQuantConfig, path: str, grid: Grid | None) -> float:
    """In bits: in the files, or as layer-mix counts them."""
    site = anatomy.sites[path]
    if grid is None:
        return 8 * site.parameters * anatomy.model.config.dtype.itemsize
    if config.target_bpw:
        return 8 * FORMATS[config.format].packed_bytes(site, grid)
    return site.parameters * (grid.bits + NOMINAL_STATISTICS / grid.group_size)


def _precision(grid: Grid | None) -> Precision:
    return Precision(grid.bits, grid.group_size) if grid else Precision(FLOAT_BITS, 0)
