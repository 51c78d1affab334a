"""The checkpoint formats."""

from ..checkpoint import Repository
from .affine import Affine
from .base import Format, Written
from .floats import Floats

FLOATS = Floats()
# In the order in which they are asked to claim a checkpoint.
FORMATS: dict[str, Format] = {format.name: format for format in (Affine(),)}


def packed_format(repository: Repository) -> Format | None:
    return next((format for format in FORMATS.values() if format.claims(repository)), None)


def format_of(repository: Repository) -> Format:
    if format := packed_format(repository):
        return format
    if not FLOATS.claims(repository):
        method = repository.quantization_config.get("quant_method")
        raise ValueError(f"{repository.label} is quantized with {method!r}, which this package does not read")
    return FLOATS


__all__ = ["FLOATS", "FORMATS", "Format", "Written", "format_of", "packed_format"]
