"""The model that each visitor made, kept from everyone else, and not for long."""

import secrets
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .catalog import Model
from .processes import folder_bytes
from .settings import KEPT_BYTES, KEPT_MINUTES


@dataclass(frozen=True)
class Made:
    model: Model
    folder: Path  # the model's; its parent holds nothing but this and the archive
    secret: str = field(default_factory=secrets.token_urlsafe)  # in the download's address
    expires: float = field(default_factory=lambda: time.monotonic() + 60 * KEPT_MINUTES)

    @property
    def archive(self) -> Path:
        return Path(f"{self.folder}.zip")


class Keeper:
    def __init__(self, forget: Callable[[Model], None]) -> None:
        """`forget` is told of each model that is removed."""
        self._forget = forget
        self._made: dict[str | None, Made] = {}  # by session, oldest first
        self._lock = threading.RLock()

    def of(self, session: str | None) -> Made | None:
        return self._made.get(session)

    def find(self, secret: str) -> Made | None:
        with self._lock:
            return next(
                (m for m in self._made.values() if secrets.compare_digest(m.secret.encode(), secret.encode())), None
            )

    def keep(self, session: str | None, made: Made) -> None:
        """Replace the visitor's earlier model, and the oldest of the others' if the disk's share is used up."""
        with self._lock:
            self.remove(session)
            self._made[session] = made
            while len(self._made) > 1 and sum(folder_bytes(m.folder.parent) for m in self._made.values()) > KEPT_BYTES:
                self.remove(next(iter(self._made)))

    def remove(self, session: str | None) -> None:
        with self._lock:
            if made := self._made.pop(session, None):
                shutil.rmtree(made.folder.parent, ignore_errors=True)
                self._forget(made.model)

    def remove_expired(self) -> None:
        with self._lock:
            for session in [session for session, made in self._made.items() if made.expires < time.monotonic()]:
                self.remove(session)
