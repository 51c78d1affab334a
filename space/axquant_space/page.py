"""The four tabs, and what passes between them."""

from typing import Any

import gradio as gr

from . import views
from .catalog import Model, recommend
from .host import Host
from .settings import MAX_QUEUED
from .tabs.browse import Browse
from .tabs.chat import Chat
from .tabs.damage import Damage
from .tabs.quantize import Quantize
from .tabs.shared import LOOKUP, QUICK, view


class Page:
    def __init__(self, host: Host, has_sign_in: bool) -> None:
        self._host = host
        with gr.Blocks(title="Which quantization?", analytics_enabled=False) as self.blocks:
            view(views.render("header.html"))
            with gr.Tabs() as self._tabs:
                with gr.Tab("Browse", id="browse"):
                    self._browse = Browse(host)
                with gr.Tab("Chat", id="chat"):
                    self._chat = Chat(host)
                with gr.Tab("See the damage", id="damage") as damage_tab:
                    self._damage = Damage(host)
                with gr.Tab("Quantize one", id="quantize") as quantize_tab:
                    self._quantize = Quantize(host, has_sign_in)
            view(views.render("footer.html", settings=host.settings))
            self._damage.show_bits_on(damage_tab.select, self._damage.model.input)
            self._quantize.show_plan_on(quantize_tab.select)
            self._connect()
        self.blocks.queue(max_size=MAX_QUEUED)
        self.blocks.space_id = None  # or Gradio adds the Hub's banner, which loads fonts from another host

    def _connect(self) -> None:
        browse, choosers = self._browse, [*self._chat.sides, self._damage.model]
        timer, seen = gr.Timer(1, active=False), gr.State(None)  # while the demonstration is being made
        inputs, outputs = [seen, self._damage.model, *browse.inputs], [seen, timer, *browse.outputs, *choosers]
        gr.on([self.blocks.load, timer.tick], self._refresh, inputs, outputs, api_name="refresh", **LOOKUP)
        self._quantize.running.then(self._offer_own, None, choosers, **QUICK)
        for source, opener, given in (
            (browse.board, self._open_chosen, browse.inputs),
            (self._quantize.made, self._open_own, None),
        ):
            self._damage.show_bits_on(source.submit(opener, given, [self._tabs, *choosers], **QUICK).then)
        self.blocks.unload(self._leave)

    def _refresh(self, request: gr.Request, seen: object, current: str | None, *filters: Any) -> Any:
        host, catalog = self._host, self._host.catalog
        status = host.demo_status  # read first: if it is done, the catalog below is whole
        catalog.refresh()
        if (now := (status, len(catalog.results))) == seen:
            return gr.skip()
        pick = None if current else recommend(list(catalog.results.values()))
        offers = self._offer(request, catalog.models[pick.repo] if pick else None)
        return [now, gr.Timer(active=status is not None), *self._browse.refresh(*filters), *offers]

    def _offer(self, request: gr.Request, model: Model | None) -> list[Any]:
        return [*self._chat.offer(request.session_hash, model), self._damage.offer(request.session_hash, model)]

    def _offer_own(self, request: gr.Request) -> list[Any]:
        made = self._host.keeper.of(request.session_hash)
        return self._offer(request, made.model if made else None)

    def _open_own(self, request: gr.Request, click: gr.EventData) -> list[Any]:
        return [gr.Tabs(selected=click.tab), *self._offer_own(request)]

    def _open_chosen(self, request: gr.Request, click: gr.EventData, *filters: Any) -> list[Any]:
        result = self._browse.chosen(*filters)
        model = self._host.catalog.models[result.repo] if result else None
        return [gr.Tabs(selected=click.tab), *self._offer(request, model)]

    def _leave(self, request: gr.Request) -> None:
        self._host.keeper.remove(request.session_hash)
