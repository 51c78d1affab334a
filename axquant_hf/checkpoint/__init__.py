"""Checkpoint files, whatever the format: finding them, reading them tensor by tensor, and writing them whole."""

from .names import Loader, Located
from .repository import Repository
from .shards import Shards
from .source import Source

__all__ = ["Loader", "Located", "Repository", "Shards", "Source"]
