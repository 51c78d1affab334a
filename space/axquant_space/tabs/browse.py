"""The measured quantizations as a table and a plot, with the chosen one's figures and snippet."""

import json
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import gradio as gr

from .. import recipes, views
from ..catalog import Result, recommend
from ..host import Host
from ..settings import GB
from .shared import QUICK, view

ALL = "All"
MAX_ROWS = 200
MEMORIES = [("Any", 0), *((f"{gb} GB", gb) for gb in (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512))]
COLUMNS = {
    "recipe": "Recipe",
    "bytes": "Size",
    "bits_per_weight": "Bits",
    "kl": "KL",
    "perplexity_change": "Perplexity",
    "top1": "Same token",
}


@dataclass(frozen=True)
class View:
    sort: str = "bytes"
    is_descending: bool = False
    clicked: str | None = None  # the row that the visitor chose, if any


class Browse:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.status = view()
        with gr.Row(elem_classes="filters"):
            self._base = gr.Dropdown([ALL], label="Base model", scale=2, min_width=260)
            self._format = gr.Dropdown([ALL], label="Format", min_width=120, filterable=False)
            self._memory = gr.Dropdown(MEMORIES, label="Fits in my memory", min_width=150, filterable=False)
        self.board = view(elem_id="board")
        self._view = gr.State(View())
        self.inputs = [self._base, self._format, self._memory, self._view]
        self.outputs = [self.status, self._base, self._format, self.board]

        changes = [self._base.input, self._format.input, self._memory.input]
        gr.on(changes, self.show, self.inputs, self.board, trigger_mode="always_last", **QUICK)
        self.board.select(self._click, self.inputs, [self._view, self.board], trigger_mode="always_last", **QUICK)

    def refresh(self, *filters: Any) -> list[Any]:
        """For `outputs`, given `inputs`."""
        host = self._host
        results = host.catalog.results.values()
        bases, formats = ([ALL, *sorted({getattr(result, key) for result in results})] for key in ("base", "format"))
        problem = host.demo_problem or host.catalog.problem
        status = views.note(ValueError(problem) if problem else host.demo_status)
        return [status, gr.update(choices=bases), gr.update(choices=formats), self.show(*filters)]

    def show(self, base: str, format: str, memory: int, view: View) -> str:
        rows = sorted(self._matching(base, format, memory), key=attrgetter(view.sort), reverse=view.is_descending)
        chosen = self.chosen(base, format, memory, view)
        return views.render(
            "browse.html",
            rows=rows[:MAX_ROWS],
            hidden=len(rows[MAX_ROWS:]),
            total=len(self._host.catalog.results),
            is_pending=self._host.demo_status is not None,
            pick=recommend(rows),
            chosen=chosen,
            snippet=chosen and self._snippet(chosen),
            is_on_hub=self._host.catalog.folder is None,
            columns=COLUMNS,
            view=view,
        )

    def chosen(self, base: str, format: str, memory: int, view: View) -> Result | None:
        rows = self._matching(base, format, memory)
        return next((row for row in rows if row.repo == view.clicked), None) or recommend(rows)

    def _matching(self, base: str, format: str, memory: int) -> list[Result]:
        return [
            result
            for result in self._host.catalog.results.values()
            if base in (ALL, result.base) and format in (ALL, result.format)
            if not memory or result.memory <= memory * GB
        ]

    def _click(self, base: str, format: str, memory: int, view: View, click: gr.EventData) -> tuple[View, str]:
        if (key := getattr(click, "sort", None)) in COLUMNS:
            view = replace(view, sort=key, is_descending=key == view.sort and not view.is_descending)
        if (repo := getattr(click, "repo", None)) in self._host.catalog.results:
            view = replace(view, clicked=repo)
        return view, self.show(base, format, memory, view)

    def _snippet(self, result: Result) -> str:
        catalog = self._host.catalog
        if self._host.is_demo:
            settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in recipes.PLAIN[result.recipe].items())
            arguments = [json.dumps(result.base), f"quantization_config=axquant_hf.AXQuantConfig({settings})"]
        elif catalog.folder and (folder := catalog.models[result.repo].folder):
            # From beside the results, since the rest of the path is nobody's business.
            arguments = [json.dumps(folder.relative_to(catalog.folder.parent).as_posix(), ensure_ascii=False)]
        else:
            arguments = [json.dumps(result.repo), *([f'revision="{result.commit}"'] if result.commit else [])]
        return views.render("snippet.py.txt", install=result.install, arguments=arguments)
