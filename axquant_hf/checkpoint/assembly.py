"""Write tensors piece by piece, then join the pieces into shards without holding a shard in memory."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .repository import write_json
from .shards import INDEX_FILE, Header, read_header

_COPY_BYTES = 2**22
_ALIGNMENT = 64  # a cache line, so that kernels read a mapped file as fast as their own memory


@dataclass(frozen=True)
class Stored:
    """A tensor in a piece file, and the sidecar that it is bound for, if any."""

    name: str
    header: Header
    sidecar: str | None


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    # Views of one buffer, such as single experts of a stack, need storage of their own to be saved.
    buffers = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    own = {
        name: (tensor.clone() if buffers[tensor.untyped_storage().data_ptr()] > 1 else tensor).cpu().contiguous()
        for name, tensor in tensors.items()
    }
    try:
        save_file(own, path)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error


def assemble(
    stored: list[Stored], pieces: Path, folder: Path, max_shard_bytes: int, metadata: dict[str, str], parameters: int
) -> None:
    """Move `stored` from the piece files to shards and an index in `folder`. A second call finishes a broken one."""
    files = _lay_out(stored, max_shard_bytes)
    remaining = Counter(each.header.file for each in stored)
    for file, tensors in files.items():
        if not (folder / file).exists():
            _join(tensors, pieces, pieces / "shard", metadata)
            (pieces / "shard").replace(folder / file)
        remaining.subtract(each.header.file for each in tensors)
        for piece in {each.header.file for each in tensors if not remaining[each.header.file]}:
            (pieces / piece).unlink(missing_ok=True)
    indexed = {each.name: file for file, tensors in files.items() for each in tensors if not each.sidecar}
    totals = {"total_size": sum(s.header.nbytes for s in stored if not s.sidecar), "total_parameters": parameters}
    write_json(folder / INDEX_FILE, {"metadata": totals, "weight_map": dict(sorted(indexed.items()))})


def _lay_out(stored: list[Stored], max_shard_bytes: int) -> dict[str, list[Stored]]:
    shards: list[list[Stored]] = []
    sidecars: dict[str, list[Stored]] = {}
    size = 0
    for each in stored:
        if each.sidecar:
            sidecars.setdefault(each.sidecar, []).append(each)
            continue
        if not shards or size + each.header.nbytes > max_shard_bytes:
            shards.append([])
            size = 0
        shards[-1].append(each)
        size += each.header.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0], **sidecars}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": shard for i, shard in enumerate(shards, 1)} | sidecars


def _join(tensors: list[Stored], pieces: Path, path: Path, metadata: dict[str, str]) -> None:
    # The format allows no gaps, so tensors stay aligned by going in order of the alignment that their size keeps.
    tensors = sorted(tensors, key=lambda each: -min(_ALIGNMENT, each.header.nbytes & -each.header.nbytes))
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for each in tensors:
        span = [offset, offset := offset + each.header.nbytes]
        entries[each.name] = {"dtype": each.header.dtype, "shape": each.header.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    starts = {file: read_header(pieces / file)[0] for file in {each.header.file for each in tensors}}
    with path.open("wb") as shard:
        shard.write(len(text).to_bytes(8, "little") + text)
        for each in tensors:
            with (pieces / each.header.file).open("rb") as piece:
                piece.seek(starts[each.header.file] + each.header.start)
                for left in range(each.header.nbytes, 0, -_COPY_BYTES):
                    shard.write(piece.read(min(left, _COPY_BYTES)))
