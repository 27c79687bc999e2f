"""Render a conversation, and find the assistant's part of the result without any markers in the template.

The conversation is rendered again with stand-ins for its contents. What lies around a stand-in is the template's
own text, and lining that up with the real rendering locates each reply. Searching for the reply's text would not do:
the user may quote it, and the template may trim it.
"""

import datetime
import json
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import ConfigError
from pipeline.fields.chat.messages import Conversation, Message
from pipeline.fields.values import BadValue

Span = tuple[int, int]
_STAND_IN = re.compile("\ue000(\\d+)\ue001")
_WAY_OUT = "\nName a template that prints each reply once and in order, in the field's `template` setting."
# Templates that print today's date get this one, so that a build can be repeated.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)


def _stand_in(number: int) -> str:
    return f"\ue000{number}\ue001"


def _untraceable(reply: int) -> ConfigError:
    return ConfigError(
        f"This chat template does not show which text is the assistant's in turn {reply + 1}." + _WAY_OUT
    )


class _Generation(Extension):
    """Accepts the `{% generation %}` tags of transformers, which print their body."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(["name:endgeneration"], drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        self.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
            value, ensure_ascii=ensure_ascii, **options
        )
        self.globals |= {"raise_exception": self._refuse, "strftime_now": TEMPLATE_DATE.strftime}

    @staticmethod
    def _refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(
        self, source: str, variables: dict[str, str], special_tokens: Sequence[str], no_tools: list[Any] | None = None
    ) -> None:
        """`no_tools` is what `tools` is where there are none: a template for tool use may loop over it."""
        self._no_tools = no_tools
        try:
            self._template = _Sandbox().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"The chat template, line {error.lineno}: {error.message}") from None
        self._variables = dict(self._template.globals) | variables | {"add_generation_prompt": False, "documents": None}
        longest_first = sorted((token for token in special_tokens if token.strip()), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._skeleton = lru_cache(4096)(self._skeleton_of)
        self._closing_length = lru_cache(4096)(self._closing_length_of)
        try:
            literals = self._skeleton(("user", "assistant"))
        except BadValue as problem:
            raise ConfigError(f"A plain exchange of user and assistant {problem}") from None
        if literals is None:
            raise ConfigError("This chat template does not show which text is the assistant's." + _WAY_OUT)
        self._ending = literals[-1]

    def _render(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        template = self._template
        # `Template.render`, less the copying of globals that takes a third of its time.
        context = template.new_context(
            {**self._variables, "messages": messages, "tools": tools or self._no_tools}, shared=True
        )
        try:
            return "".join(template.root_render_func(context))
        except Exception as error:  # A template can raise anything.
            raise BadValue(f"is refused by the chat template: {error}") from None

    def _skeleton_of(self, roles: tuple[str, ...]) -> list[str] | None:
        """The template's own text around the contents of such a conversation, if it prints each once, in order."""
        pieces = _STAND_IN.split(
            self._render([{"role": role, "content": _stand_in(n)} for n, role in enumerate(roles)])
        )
        return pieces[::2] if pieces[1::2] == list(map(str, range(len(roles)))) else None

    def _closing_length_of(self, following: str) -> int:
        """How much of the text after a reply ends its turn, rather than starting the next."""
        special, at_the_end = self._special.search(following), self._special.search(self._ending)
        if special and at_the_end and not following[: special.start()].strip():
            return special.end()
        shared = os.path.commonprefix([following, self._ending])  # noqa: RUF071 (by character is meant)
        return min(len(shared), special.end()) if special and at_the_end else len(shared)

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the characters of each reply with its end of turn."""
        if not conversation.replies:
            return "", []
        text = self._render(conversation.messages, conversation.tools)
        spans = self._spans_by_skeleton(conversation, text)
        if spans is None:
            spans = [self._span_of(conversation, text, reply) for reply in conversation.replies]
        elif any(conversation.messages[reply].get("tool_calls") for reply in conversation.replies):
            raise BadValue("has tool calls, which this chat template does not print.\nName a template that does.")
        return text, spans

    def _spans_by_skeleton(self, conversation: Conversation, text: str) -> list[Span] | None:
        """The usual case, with no further rendering: contents are printed as they are, or trimmed."""
        contents = [message["content"] for message in conversation.messages]
        try:
            literals = self._skeleton(tuple([message["role"] for message in conversation.messages]))
        except BadValue:
            return None
        if literals is None:
            return None
        for _ in range(2):
            pieces = [""] * (2 * len(contents) + 1)
            pieces[::2], pieces[1::2] = literals, contents
            if "".join(pieces) == text:
                spans = []
                for reply in conversation.replies:
                    start = sum(map(len, pieces[: 2 * reply + 1]))
                    spans.append((start, start + len(contents[reply]) + self._closing_length(literals[reply + 1])))
                return spans
            contents = [content.strip() for content in contents]
        return None

    def _span_of(self, conversation: Conversation, text: str, reply: int) -> Span:
        try:
            return self._span_by_substitution(conversation, text, reply)
        except BadValue:
            # Some templates refuse a tool's answer once the call before it is replaced. Then stop at the reply.
            earlier = conversation._replace(messages=conversation.messages[: reply + 1])
            head = self._render(earlier.messages, earlier.tools)
            if not text.startswith(head):
                raise _untraceable(reply) from None
            return self._span_by_substitution(earlier, head, reply)

    def _span_by_substitution(self, conversation: Conversation, text: str, reply: int) -> Span:
        """Replace one reply. Whatever then differs from the real text is the reply, tool calls included."""
        messages = list(conversation.messages)
        messages[reply] = {"role": "assistant", "content": _stand_in(reply)}
        around = self._render(messages, conversation.tools).split(_stand_in(reply))
        if len(around) == 2:
            before, after = around
            closing = self._closing_length_of(after)
            # A turn that calls a tool may close in another way, and one with reasoning may open in another way.
            start = len(before) if text.startswith(before) else self._turn_start(conversation, text, reply)
            end = len(text) - len(after) + closing
            if start is not None and text.endswith(after[closing:]) and start <= end:
                return start, end
        raise _untraceable(reply)

    def _turn_start(self, conversation: Conversation, text: str, reply: int) -> int | None:
        """Where the prompt for this reply would end, if the text begins with that prompt."""
        variables = self._variables | {"add_generation_prompt": True, "tools": conversation.tools}
        try:
            prompt = self._template.render(variables, messages=conversation.messages[:reply])
        except Exception:
            return None
        return len(prompt) if text.startswith(prompt) else None
