"""From a float source and a config to finished units. `quantize` writes them; `from_pretrained` keeps them."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .assignment import assign
from .checkpoint import Repository, Source
from .config import AXQuantConfig
from .errors import some
from .formats import FLOATS, FORMATS, Format, format_of
from .methods import METHODS, Cost, Job, Piece
from .planning import Plan
from .progress import Monitor

logger = logging.getLogger("axquant_hf")


def require_float(repository: Repository) -> None:
    if (format := format_of(repository)) is not FLOATS:
        raise ValueError(
            f"{repository.label} is already quantized ({format.name}), and quantizing it again would add to its error. "
            "Start from its base model, load it without settings, or use `axquant-hf convert`."
        )


@dataclass
class Production:
    format: Format
    method: str
    job: Job
    plan: Plan

    @classmethod
    def prepare(cls, source: Source, config: AXQuantConfig, device: torch.device, monitor: Monitor) -> "Production":
        """Decide every module's grid, and report the exceptions, before any long work."""
        source.check_shapes()
        assignment = assign(source.anatomy, config)
        plan = assignment.plan(source.repository.label, source.repository.commit, config)
        _report_exceptions(plan)
        return cls(FORMATS[config.format], config.method, Job(source, assignment.grids, config, device, monitor), plan)

    def cost(self) -> Cost:
        return METHODS[self.method].cost(self.job)

    def pieces(self) -> Iterator[Piece]:
        for piece in METHODS[self.method].run(self.job):
            for name, weight in piece.weights.items():
                if isinstance(weight, Tensor):
                    piece.weights[name] = self.format.settle(name, weight, self.job.source.anatomy)
            for note in piece.notes:
                logger.warning("%s", note)
            yield piece


def _report_exceptions(plan: Plan) -> None:
    by_note = defaultdict(list)
    for module in plan.modules:
        if module.note:
            by_note[module.note].append(module.path)
    for note, paths in by_note.items():
        logger.warning("%s: %s", some(paths, 2), note)
