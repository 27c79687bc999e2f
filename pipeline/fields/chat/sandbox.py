"""A chat template in Jinja's sandbox, with the filters and tags that transformers gives it."""

import datetime
import json
from collections.abc import Mapping
from contextlib import suppress
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from pipeline.errors import ConfigError
from pipeline.fields.values import BadValue

Span = tuple[int, int]
# Templates that print today's date get this one, so that a build can be repeated.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
_MARKER = "\ufdd0generation\ufdd1"  # between two of Unicode's noncharacters
_DICT_METHODS, _PLAIN_KINDS = frozenset(dir(dict)), frozenset([LoopContext, Namespace, str])


class _Generation(Extension):
    """`{% generation %}` prints a marker on either side of its body."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return [
            nodes.Output([nodes.TemplateData(_MARKER)]),
            nodes.Scope(body),
            nodes.Output([nodes.TemplateData(_MARKER)]),
        ]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, **more: Any) -> str:
    if type(indent) is int and indent > 0 and separators is None:
        with suppress(msgspec.DecodeError):  # Python's own indenting is ten times slower.
            return msgspec.json.format(json.dumps(value, ensure_ascii=ensure_ascii, **more), indent=indent)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **more)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Its checks take most of a rendering's time, so what is plainly safe passes them by."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        self.filters["tojson"] = _to_json
        self.globals |= {"raise_exception": _refuse, "strftime_now": TEMPLATE_DATE.strftime}

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_METHODS:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute == "get":
                return obj.get
        elif kind in _PLAIN_KINDS and attribute[0] != "_" and attribute not in ("format", "format_map"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(__self, __context: Any, __obj: Any, *arguments: Any, **options: Any) -> Any:
        if __obj is Namespace or (type(__obj) is BuiltinMethodType and type(__obj.__self__) in (str, dict)):
            options.pop("_loop_vars", None)
            options.pop("_block_vars", None)
            return __obj(*arguments, **options)
        return super().call(__context, __obj, *arguments, **options)


class Renderer:
    """Renders messages as `apply_chat_template` does."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        try:
            self._template = _Sandbox().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"The chat template, line {error.lineno}: {error.message}") from None
        self._variables = {**self._template.globals, "documents": None, "tools": None, **variables}

    def with_markers(self, messages: list[Any], tools: Any = None, *, prompt: bool = False) -> tuple[str, list[Span]]:
        """The text, and the stretches that the template marks as generated."""
        variables = {**self._variables, "messages": messages, "add_generation_prompt": prompt}
        if tools:
            variables["tools"] = tools
        try:  # `Template.render`, less the copying of globals that takes a third of its time.
            text = "".join(self._template.root_render_func(self._template.new_context(variables, shared=True)))
        except Exception as error:  # A template can raise anything.
            advice = "Change the row in a transform, or name another template in the field's `template` setting."
            raise BadValue(f"is refused by the chat template: {error}\n{advice}") from None
        if _MARKER not in text:
            return text, []
        pieces, spans, at = text.split(_MARKER), [], 0
        for before, body in zip(pieces[::2], pieces[1::2], strict=False):
            spans.append((at + len(before), at := at + len(before) + len(body)))
        return "".join(pieces), spans

    def __call__(self, messages: list[Any], tools: Any = None, *, prompt: bool = False) -> str:
        return self.with_markers(messages, tools, prompt=prompt)[0]

    def attempt(self, messages: list[Any], tools: Any = None, *, prompt: bool = False) -> str:
        """Empty if the template refuses."""
        try:
            return self(messages, tools, prompt=prompt)
        except BadValue:
            return ""
