"""Plan any model; quantize one that fits; hand the result to the visitor who made it."""

import shutil
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

import gradio as gr

from .. import compute, hub, jobs, processes, recipes, views
from ..catalog import Model
from ..host import Host
from ..keeper import Made
from ..messages import Status
from .shared import AT_ONCE, LOOKUP, QUANTIZING, view

if TYPE_CHECKING:
    from axquant_hf import Plan

DEFAULT_RECIPE = "affine-4bit"


@dataclass
class Switch:
    """A visitor's Stop button. Gradio's own cancelling can miss a generator that is in the middle of a step."""

    is_stopped: bool = False

    def start(self) -> None:
        self.is_stopped = False

    def stop(self) -> str:
        self.is_stopped = True
        return views.note("Stopped.")


class Quantize:
    def __init__(self, host: Host, has_sign_in: bool) -> None:
        self._host = host
        with gr.Row():
            self._model = gr.Textbox(host.settings.demo_model, label="Model id", max_lines=1, scale=2, min_width=260)
            self._recipe = gr.Dropdown(list(recipes.PLAIN), value=DEFAULT_RECIPE, label="Recipe", filterable=False)
        with gr.Row():
            show = gr.Button("Show plan", min_width=110, scale=2)
            run = gr.Button("Quantize", variant="primary", min_width=100, scale=2)
            stop = gr.Button("Stop", min_width=70)
        status, self.made, self._plan = view(elem_id="run-status"), view(elem_id="made"), view(elem_id="plan")
        if has_sign_in:
            self._add_push()

        self._inputs = [self._model, self._recipe]
        self.show_plan_on(show.click, self._model.submit, self._recipe.input)
        switch, outputs = gr.State(Switch()), [status, self._plan, self.made]
        started = run.click(Switch.start, switch, None, **AT_ONCE)
        inputs = [*self._inputs, switch]
        self.running = started.then(self._run, inputs, outputs, show_progress_on=self._model, **QUANTIZING)
        stop.click(Switch.stop, switch, status, **AT_ONCE)

    def show_plan_on(self, *triggers: Any) -> None:
        outputs = [self._plan, self._recipe]
        gr.on(triggers, self._show_plan, self._inputs, outputs, trigger_mode="always_last", **LOOKUP)

    def _add_push(self) -> None:
        view(views.note("To push the result to your account, sign in before you quantize: it reloads the page."))
        with gr.Row(equal_height=True):
            gr.LoginButton(icon=None, min_width=200)
            name = gr.Textbox(label="Repo name", placeholder="Repo name (optional)", container=False, max_lines=1)
            push = gr.Button("Push as a private repo", min_width=200)
        push.click(self._push, name, view(elem_id="push-status"), **LOOKUP)

    def _show_plan(self, text: str, recipe: str) -> Iterator[tuple[str, Any]]:
        yield views.note(Status("Reading the model's config")), gr.skip()
        from .. import engine  # noqa: F401  (the recipes' names come with it)

        choices = gr.update(choices=recipes.names())
        try:
            listing, plan = _plan(text, recipe)
            shown = views.render("plan.html", repo=listing.repo, recipe=recipe, plan=plan)
        except Exception as error:
            yield views.note(error), choices
            return
        try:
            self._require_runnable(listing, plan)
        except ValueError as refusal:
            shown += views.note(f"{refusal} The plan holds on a machine of your own.")
        yield shown, choices

    def _require_runnable(self, listing: hub.Listing, plan: "Plan") -> None:
        hub.require_size(listing.repo, 2 * plan.parameters, self._host.settings.max_model_bytes)
        listing.require_loadable(self._host.settings.max_model_bytes)

    def _run(self, text: str, recipe: str, switch: Switch, request: gr.Request) -> Iterator[tuple[Any, ...]]:
        if switch.is_stopped:  # while it waited in the queue
            return
        try:
            yield views.note(Status("Reading the model's config")), gr.skip(), gr.skip()
            listing, plan = _plan(text, recipe)
            yield gr.skip(), views.render("plan.html", repo=listing.repo, recipe=recipe, plan=plan), gr.skip()
            self._require_runnable(listing, plan)
            with closing(self._make(listing, recipe, request.session_hash)) as steps:
                for status in steps:
                    if switch.is_stopped:
                        break
                    yield views.note(status), gr.skip(), gr.skip()
            if switch.is_stopped:  # said again, since a status that was on its way may have overwritten it
                yield switch.stop(), gr.skip(), gr.skip()
                return
            yield "", gr.skip(), views.render("made.html", made=self._host.keeper.of(request.session_hash))
        except Exception as error:
            yield views.note(error), gr.skip(), gr.skip()

    def _make(self, listing: hub.Listing, recipe: str, session: str | None) -> Generator[Status]:
        host, base = self._host, Model(listing.repo, listing.commit)
        name, minutes = f"{listing.repo.rpartition('/')[2][:70]}-{recipe}", host.settings.max_run_minutes
        with ExitStack() as loan, ExitStack() as unless_finished:
            (source,) = yield from host.shelf.borrow([base], loan)
            output = Path(mkdtemp(dir=host.root), name)
            unless_finished.callback(shutil.rmtree, output.parent, ignore_errors=True)
            arguments = (listing, source, recipe, output, minutes)
            yield from processes.run(jobs.quantize, *arguments, minutes=minutes, first=Status("Starting"))
            host.keeper.keep(session, Made(Model(f"{name} (yours)", folder=output, base=base), output))
            unless_finished.pop_all()

    def _push(
        self, name: str, request: gr.Request, profile: gr.OAuthProfile | None, token: gr.OAuthToken | None
    ) -> Iterator[str]:
        try:
            if profile is None or token is None:
                raise ValueError("Sign in first.")
            if (made := self._host.keeper.of(request.session_hash)) is None:
                raise ValueError("Quantize a model first.")
            yield views.note(Status("Uploading"))
            repo = hub.push(made.folder, profile.username, name or made.folder.name, token.token)
            yield views.note(f"Pushed to {repo}. It is private until you change that in its settings.")
        except Exception as error:
            yield views.note(error)


def _plan(text: str, recipe: str) -> tuple[hub.Listing, "Plan"]:
    listing = hub.list_model(hub.parse_id(text))
    config = hub.read_record(listing.repo, "config.json", listing.commit)
    from .. import engine

    return listing, compute.submit(engine.plan, config, recipe).result()
