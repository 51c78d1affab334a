"""Plain words for visitors."""

import logging
import re
import tempfile
from dataclasses import dataclass

from .settings import MAX_CHARACTERS

logger = logging.getLogger("axquant_space")
_TEMPORARY = re.compile(re.escape(tempfile.gettempdir()) + r"[/\\][^\s'\",:]*")


@dataclass(frozen=True)
class Status:
    """What is going on. `share` is how much of it is done, where that is known."""

    text: str
    share: float | None = None


def size(nbytes: float) -> str:
    """To three figures. The package's own formatter would bring PyTorch with it."""
    unit, name = next(((u, n) for u, n in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if nbytes >= u), (1e3, "kB"))
    return f"{nbytes / unit:.{2 if nbytes < 10 * unit else 1 if nbytes < 100 * unit else 0}f} {name}"


def explain(error: Exception) -> str:
    """The cause, for an error that input can bring about. Any other goes to the log alone."""
    if isinstance(error, ValueError | OSError | MemoryError) and str(error):
        return _TEMPORARY.sub("the model's folder", str(error))[:600]
    logger.error("A request failed", exc_info=error)
    return "That did not work, for a reason on this side. The cause is in the host's log."


def checked_text(text: str | None) -> str:
    if not text or not text.strip():
        raise ValueError("Write something first.")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"That is {len(text):,} characters, and the limit here is {MAX_CHARACTERS:,}.")
    return text
