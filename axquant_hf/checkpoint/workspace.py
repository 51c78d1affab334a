"""The hidden folder in which an output is built, so that it appears whole or not at all, and a run can resume."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .repository import read_json, write_json


class Workspace:
    def __init__(self, output: str | Path, overwrite: bool, inputs: Iterable[Path]) -> None:
        """Refuses an output whose replacement would delete one of `inputs`."""
        self.output = Path(output).expanduser().resolve()
        self.root = self.output.with_name(f".{self.output.name}.partial") if self.output.name else self.output
        self.pieces, self.staged, self.downloads = self.root / "pieces", self.root / "staged", self.root / "downloads"
        self._overwrite = overwrite
        for path in inputs:
            if any(place.is_relative_to(self.output) for place in (path.resolve(), path.parent.resolve() / path.name)):
                raise ValueError(f"{self.output} holds the input {path.name}; choose another output folder")
        self._check_output()

    @contextmanager
    def open(self, settings: dict[str, Any]) -> Iterator[None]:
        """Hold the workspace for a run. It is kept after a failure only if a piece was finished."""
        self.root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.root / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"Another run is writing {self.output}") from None
        try:
            self._claim(json.loads(json.dumps(settings)))
            yield
            self._publish()
        finally:
            lock.release()
            if not self._has_progress() and not (self.root / "replaced").exists():
                shutil.rmtree(self.root)

    def _has_progress(self) -> bool:
        return any(self.pieces.glob("*.json"))

    def _claim(self, settings: dict[str, Any]) -> None:
        marker = self.root / "settings.json"
        if self._has_progress():
            before = read_json(marker)
            if changed := [key for key in before | settings if before.get(key) != settings.get(key)]:
                raise ValueError(
                    f"{self.root} holds an unfinished run that differs in: {', '.join(changed)}. "
                    "Repeat that run to finish it, or delete the folder to start anew."
                )
        else:
            for stale in (self.pieces, self.staged):
                shutil.rmtree(stale, ignore_errors=True)
            write_json(marker, settings)
        self.pieces.mkdir(exist_ok=True)
        self.staged.mkdir(exist_ok=True)

    def _check_output(self) -> None:
        if Path.cwd().resolve().is_relative_to(self.output) or self.output.is_mount():
            raise ValueError(f"{self.output} is in use as a working folder or mount point; name a folder inside it")
        if self.output.exists() and not self.output.is_dir():
            raise FileExistsError(f"{self.output} is a file")
        if self.output.is_dir() and any(self.output.iterdir()) and not self._overwrite:
            raise FileExistsError(f"{self.output} is not empty; pass --overwrite (overwrite=True) to replace it")

    def _publish(self) -> None:
        self._check_output()  # files may have arrived during a long run
        replaced = self.root / "replaced"
        if self.output.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self.output.rename(replaced)
        # The journal goes first: once the shards have left, it would describe pieces that exist nowhere.
        self.pieces.rename(self.staged.with_name(f"spent-{self.pieces.stat().st_mtime_ns}"))
        self.staged.rename(self.output)
        shutil.rmtree(replaced, ignore_errors=True)
