"""One prompt, streamed from two models."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gradio as gr

from .. import views
from ..catalog import Model
from ..host import Host
from ..messages import Status, checked_text
from ..records import Reply, Sampling
from ..settings import MAX_NEW_TOKENS
from .shared import AT_ONCE, RUNNING, model_choices, view

EXAMPLES = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "What is 17 times 23?",
    "Write a short poem about a lighthouse.",
)


@dataclass
class Turn:
    message: str
    replies: list[Reply] = field(default_factory=lambda: [Reply(), Reply()])


@dataclass
class Conversation:
    """Changed in place, so that a reply that was stopped keeps what it had said."""

    names: tuple[str, ...] = ()
    turns: list[Turn] = field(default_factory=list)

    def messages(self, side: int) -> list[dict[str, str]]:
        """As one of the models sees it, up to the reply that is due."""
        said = [(("user", turn.message), ("assistant", turn.replies[side].text)) for turn in self.turns]
        return [{"role": role, "content": content} for pair in said for role, content in pair][:-1]

    def stop(self) -> None:
        for turn in self.turns[-1:]:
            turn.replies = [replace(reply, ending=reply.ending or "stopped") for reply in turn.replies]

    def html(self) -> str:
        return views.render("chat.html", names=self.names, turns=self.turns)


class Chat:
    def __init__(self, host: Host) -> None:
        self._host = host
        with gr.Row():
            self.sides = [gr.Dropdown([], label=label, min_width=260) for label in ("Left", "Right")]
        transcript, status = view(Conversation().html(), "transcript"), view(elem_id="chat-status")
        with gr.Row(equal_height=True):
            message = gr.Textbox(
                label="Message", placeholder="Ask both models", container=False, scale=9, min_width=280
            )
            send = gr.Button("Send", variant="primary", min_width=80)
            stop, clear = (gr.Button(label, min_width=80) for label in ("Stop", "Clear"))
        with gr.Row(elem_classes="examples"):
            for example in (gr.Button(text, size="sm") for text in EXAMPLES):
                example.click(None, example, message, js="text => text")
        with gr.Accordion("Sampling", open=False), gr.Row():
            slider = partial(gr.Slider, min_width=240)
            sampling = [
                slider(1, MAX_NEW_TOKENS, 128, step=1, label="New tokens"),
                slider(0, 2, 0, step=0.05, label="Temperature"),
                slider(0.05, 1, 0.9, step=0.05, label="Top-p"),
                slider(0, 9999, 0, step=1, label="Seed"),
            ]
        conversation = gr.State(Conversation())

        inputs, outputs = [message, *self.sides, *sampling, conversation], [transcript, status]
        sends = [message.submit, send.click]
        reply = gr.on(
            sends, self._reply, inputs, [*outputs, message], show_progress_on=message, api_name="chat", **RUNNING
        )
        stop.click(self._stop, conversation, outputs, cancels=reply, **AT_ONCE)
        restarts = [clear.click, *(side.change for side in self.sides)]
        gr.on(restarts, self._clear, None, [*outputs, conversation], cancels=reply, **AT_ONCE)

    def offer(self, session: str | None, model: Model | None) -> list[Any]:
        """For `sides`: the visitor's choices, and `model` against its base."""
        choices = model_choices(self._host, session, with_bases=True)
        values = [{"value": model.base.name}, {"value": model.name}] if model and model.base else [{}, {}]
        return [gr.update(choices=choices, **value) for value in values]

    def _reply(
        self,
        message: str,
        left: str,
        right: str,
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        seed: int,
        conversation: Conversation,
        request: gr.Request,
    ) -> Iterator[tuple[Any, ...]]:
        turn = Turn(message)
        try:
            checked_text(message)
            sampling = Sampling(int(max_new_tokens), temperature, top_p, int(seed))
            models = [self._host.choose(request.session_hash, name) for name in (left, right)]
            if conversation.names != (left, right):
                conversation.names, conversation.turns = (left, right), []
            conversation.turns.append(turn)
            yield conversation.html(), "", ""
            from .. import engine

            with closing(self._host.run(engine.chat, models, [*map(conversation.messages, (0, 1))], sampling)) as steps:
                for step in steps:
                    if all(reply.ending for reply in turn.replies):  # Gradio can miss a Stop that comes during a step
                        return
                    if isinstance(step, Status):
                        yield gr.skip(), views.note(step), gr.skip()
                    else:
                        turn.replies = step
                        yield conversation.html(), "", gr.skip()
        except Exception as error:
            conversation.turns = [each for each in conversation.turns if each is not turn]
            yield conversation.html(), views.note(error), message

    @staticmethod
    def _stop(conversation: Conversation) -> tuple[str, str]:
        conversation.stop()
        return conversation.html(), ""

    @staticmethod
    def _clear() -> tuple[str, str, Conversation]:
        return Conversation().html(), "", Conversation()
