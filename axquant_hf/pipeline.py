"""`plan` and `quantize`: from a model's files to a checkpoint's, one block in memory at a time."""

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from .assignment import assign
from .checkpoint import Repository, Shards, Source
from .checkpoint.assembly import save_tensors
from .checkpoint.shards import FetchedShards
from .checkpoint.workspace import Workspace
from .config import AXQuantConfig
from .formats import FLOATS
from .opening import open_whole, skeleton_of
from .planning import Anatomy, Plan
from .production import Production, require_float
from .progress import Monitor, Progress
from .resources import choose_device, require_disk, require_memory, size
from .side_files import copy_side_files
from .writer import DEFAULT_SHARD_SIZE, Writer, shard_bytes


def plan(
    model: str | os.PathLike,
    config: AXQuantConfig | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
) -> Plan:
    """Each module's precision and the size of the result, from `config.json` alone."""
    config = config or AXQuantConfig()
    repository = Repository(model, revision=revision, token=token)
    require_float(repository)
    return assign(Anatomy(skeleton_of(repository, dtype)), config).plan(repository.label, repository.commit, config)


def quantize(
    model: str | os.PathLike,
    output: str | os.PathLike,
    config: AXQuantConfig | None = None,
    *,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    fetch_as_needed: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    progress: Callable[[Progress], None] | None = None,
    cancel: threading.Event | None = None,
) -> Plan:
    """Quantize a folder or Hub model into the folder `output`, and return what was done.

    After an interruption, the same call goes on from the last finished block. `fetch_as_needed` keeps only the Hub
    shards in use, outside the cache. Setting `cancel` raises `Cancelled`.
    """
    config, max_shard_bytes, device = config or AXQuantConfig(), shard_bytes(max_shard_size), choose_device(device)
    repository = Repository(model, revision=revision, token=token)
    workspace = open_workspace(repository, output, overwrite, _calibration_files(config))
    plan(model, config, dtype=dtype, revision=repository.commit, token=token)  # fails before any large download
    is_fetched = fetch_as_needed and not repository.is_local
    source = open_whole(
        FLOATS, FetchedShards(repository, workspace.downloads) if is_fetched else Shards(repository), dtype
    )
    with workspace.open({**fingerprint(source, max_shard_bytes), **_settings_fingerprint(config)}):
        production = Production.prepare(source, config, device, Monitor(progress, cancel))
        writer = Writer(production.format, source.anatomy, workspace.pieces)
        _resume(production, writer, workspace.pieces)
        _check_resources(production, workspace, max_shard_bytes)
        copy_side_files(repository, workspace.staged)
        for piece in production.pieces():
            _checkpoint(piece.state, workspace.pieces, len(writer.finished) + 1)
            writer.add(piece)
            _state_file(workspace.pieces, len(writer.finished) - 1).unlink(missing_ok=True)
        write_extras(source, writer)
        production.job.monitor.report("Writing shards")
        return writer.finish(workspace.staged, production.plan, max_shard_bytes)


def open_workspace(repository: Repository, output: str | os.PathLike, overwrite: bool, inputs: list[Path]) -> Workspace:
    weights = repository.folder.glob("*.safetensors")
    return Workspace(Path(output), overwrite, [repository.folder / "config.json", *weights, *inputs])


def fingerprint(source: Source, max_shard_bytes: int) -> dict[str, Any]:
    """What must stay the same for an interrupted run to go on."""
    repository = source.repository
    files = sorted({"config.json", *(header.file for header in source.shards.headers.values())})
    version = repository.commit or [_file_version(repository.folder / file) for file in files]
    return {"source": [repository.label, version], "dtype": str(source.dtype), "shard size": max_shard_bytes}


def write_extras(source: Source, writer: Writer) -> None:
    """Carry over what the model has no place for, a module at a time so that a large one need not fit whole."""
    groups = defaultdict(list)
    for key in source.extras:
        groups["extras:" + ".".join(key.split(".")[:5])].append(key)
    for unit, keys in groups.items():
        if unit not in writer.finished:
            writer.add_extras(unit, {key: source.read_extra(key) for key in keys})


def _file_version(path: Path) -> list[Any]:
    return [path.name, path.stat().st_size, path.stat().st_mtime_ns]


def _calibration_files(config: AXQuantConfig) -> list[Path]:
    given = config.calibration
    return [Path(given)] if isinstance(given, str | os.PathLike) and os.path.isfile(given) else []  # noqa: PTH113


def _settings_fingerprint(config: AXQuantConfig) -> dict[str, Any]:
    text = [_file_version(path) for path in _calibration_files(config)] or config.calibration
    overrides = list(config.overrides.items())  # their order matters
    return {**config.settings(), "overrides": overrides, "calibration": hashlib.sha256(repr(text).encode()).hexdigest()}


def _state_file(pieces: Path, finished: int) -> Path:
    return pieces / f"{finished:05}.state"


def _checkpoint(state: dict[str, torch.Tensor], pieces: Path, finished: int) -> None:
    if state:
        save_tensors(state, _state_file(pieces, finished))


def _resume(production: Production, writer: Writer, pieces: Path) -> None:
    job = production.job
    job.finished = writer.finished
    if job.finished:
        job.monitor.report(f"Resuming after {job.finished[-1]}")
        if (state := _state_file(pieces, len(job.finished))).exists():
            job.state = {name: tensor.clone() for name, tensor in load_file(state).items()}


def _check_resources(production: Production, workspace: Workspace, max_shard_bytes: int) -> None:
    cost, job, nbytes = production.cost(), production.job, production.plan.nbytes
    # Joining a shard needs room for it beside its pieces.
    disk = nbytes * len(job.pending()) // len(job.source.units) + min(nbytes, max_shard_bytes) + cost.disk
    if isinstance(job.source.shards, FetchedShards):
        disk += job.source.shards.peak_bytes()
    minutes = f"{cost.seconds / 60:.0f} min" if cost.seconds > 90 else f"{cost.seconds:.0f} s"
    job.monitor.report(f"Estimate: {minutes} on {job.device.type}, {size(cost.memory)} of memory, {size(disk)} of disk")
    require_memory(cost.memory, f"The {production.method} method")
    require_disk(disk, workspace.root)
