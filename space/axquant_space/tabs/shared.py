"""What the tabs have in common."""

from typing import Any

import gradio as gr

from ..host import Host
from ..settings import MAX_RUNNING
from ..views import TEMPLATES

# Options for events. Each group has its own places in the queue, so that slow work holds up no quick work.
_UNLISTED: dict[str, Any] = {"api_visibility": "undocumented", "show_progress": "hidden"}
QUICK = _UNLISTED | {"concurrency_id": "quick", "concurrency_limit": 8}
LOOKUP = _UNLISTED | {"concurrency_id": "lookup", "concurrency_limit": 4}
_LONG = _UNLISTED | {"show_progress": "minimal"}  # which shows a visitor's place in the queue
RUNNING = _LONG | {"concurrency_id": "running", "concurrency_limit": MAX_RUNNING}
QUANTIZING = _LONG | {"concurrency_id": "quantizing", "concurrency_limit": 1}
AT_ONCE = _UNLISTED | {"queue": False}  # works even when the queue is full

_CLICKS = (TEMPLATES / "clicks.js").read_text(encoding="utf-8")


def view(html: str = "", elem_id: str | None = None) -> gr.HTML:
    """A place for the output of `views`."""
    return gr.HTML(html, elem_id=elem_id, elem_classes="view", apply_default_css=False, js_on_load=_CLICKS)


def model_choices(host: Host, session: str | None, with_bases: bool) -> list[tuple[str, str]]:
    models = host.models(session).values()
    return [(model.label, model.name) for model in models if with_bases or model.base]
