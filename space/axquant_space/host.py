"""What all visitors share: the catalog, the model cache, and the work that starts once the page is up."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

from . import compute, hub, jobs, processes
from .catalog import Catalog, Model, recommend
from .keeper import Keeper
from .messages import Status, explain
from .records import Sampling
from .settings import Settings
from .shelf import Shelf

T = TypeVar("T")


class Host:
    def __init__(self, settings: Settings, root: Path) -> None:
        """All that is written goes under `root`."""
        self.settings, self.root = settings, root
        self.is_demo = settings.index is None
        self.catalog = Catalog(settings.index or mkdtemp(dir=root))
        self.shelf = Shelf(root, settings, unload=lambda folder: compute.submit(_unload, folder))
        self.keeper = Keeper(self.shelf.discard)
        self.demo_status = Status(f"Fetching {settings.demo_model}") if self.is_demo else None  # until it is done
        self.demo_problem = ""

    def models(self, session: str | None) -> dict[str, Model]:
        """All that a visitor may choose from. A choice is only ever looked up here, never opened."""
        if (made := self.keeper.of(session)) and (base := made.model.base):
            return {made.model.name: made.model, base.name: base} | self.catalog.models
        return self.catalog.models

    def choose(self, session: str | None, name: str | None) -> Model:
        if (model := self.models(session).get(name or "")) is None:
            raise ValueError("That model is no longer here. Choose another." if name else "Choose a model first.")
        return model

    def run(self, task: Callable[..., Generator[T]], models: Sequence[Model], *args: Any) -> Generator[Status | T]:
        """The steps of one of the engine's tasks, after those of fetching its models."""
        with ExitStack() as loan:
            folders = yield from self.shelf.borrow(models, loan)
            yield from compute.stream(task, folders, *args)

    def start(self) -> None:
        threading.Thread(target=self._keep_house, daemon=True).start()

    def _keep_house(self) -> None:
        compute.submit(_unload, self.root)  # imports the engine while the first visitor reads
        if self.is_demo:
            try:
                for self.demo_status in self._demonstrate():  # noqa: B020
                    pass
            except Exception as error:
                self.demo_problem = f"The demonstration could not be prepared. {explain(error)}"
            self.demo_status = None
        while True:
            time.sleep(60)
            self.keeper.remove_expired()

    def _demonstrate(self) -> Generator[Status]:
        listing, minutes = hub.list_model(self.settings.demo_model), self.settings.max_run_minutes
        base = Model(listing.repo, listing.commit)
        with ExitStack() as loan:
            (source,) = yield from self.shelf.borrow([base], loan)
            arguments = (listing, source, self.catalog.folder, minutes)
            yield from processes.run(jobs.demonstrate, *arguments, minutes=minutes, first=Status("Starting"))
        self.catalog.refresh()
        if (pick := recommend(list(self.catalog.results.values()))) and not compute.IS_ZERO_GPU:
            from . import engine

            greetings = [[{"role": "user", "content": "Hello"}]] * 2
            for _ in self.run(engine.chat, [base, self.catalog.models[pick.repo]], greetings, Sampling(3)):
                yield Status("Warming up the chat", 1)


def _unload(folder: Path) -> None:
    from . import engine

    engine.unload(folder)
