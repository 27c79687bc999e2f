"""Find a chat field's templates and their variables among its tokenizer's files."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError
from pipeline.fields.chat.template import ChatTemplate
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.pretrained import TEMPLATE, TOOL_TEMPLATE
from pipeline.tokenization.spec import content_of


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except FileNotFoundError:
        raise ConfigError(f"This dataset holds no copy of {path.name}.\nBuild it again.") from None


def _token_variables(encoder: Encoder) -> dict[str, str]:
    """`bos_token` and its kin, and those of a model's own, such as `eot_token`."""
    if not encoder.config:
        return {f"{role}_token": token for role, token in encoder.spec.role_tokens.items()}
    named = dict(encoder.config)
    for group in ("extra_special_tokens", "model_specific_special_tokens"):
        named |= own if isinstance(own := encoder.config.get(group), dict) else {}
    tokens = {name: value for name, value in named.items() if name.endswith("_token") and isinstance(value, str | dict)}
    return {name: token for name, value in tokens.items() if (token := content_of(value))}


class Templates:
    """A tokenizer's template, and the one for conversations with tools if it has another. `own` replaces both."""

    def __init__(self, field: str, encoder: Encoder, own: Path | None, variables: Mapping[str, Any]) -> None:
        if encoder.spec.model == "SentencePiece":
            raise ConfigError(
                f"fields.{field}: a chat field needs a tokenizer.json, as a .model file knows no chat tokens.\n"
                "transformers writes one with AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
            )
        given = encoder.config.get("chat_template")
        named = {each["name"]: each["template"] for each in given} if isinstance(given, list) else {"default": given}
        files = {"default": encoder.files.get(TEMPLATE), "tool_use": encoder.files.get(TOOL_TEMPLATE)}
        named |= {name: _text_of(path) for name, path in files.items() if path}
        self._sources: dict[str, Any] = {"default": _text_of(own)} if own else named
        if not self._sources.get("default"):
            raise ConfigError(
                f"fields.{field}: this tokenizer has no chat template.\n"
                "Use an instruction-tuned model's tokenizer, or name a Jinja file in the field's `template` setting."
            )
        self._variables = _token_variables(encoder) | dict(variables)
        self._added = [token.content for token in encoder.spec.added]
        self.plain = ChatTemplate(self._sources["default"], self._variables, self._added)

    @cached_property
    def for_tools(self) -> ChatTemplate:
        if "tool_use" not in self._sources:
            return self.plain
        return ChatTemplate(self._sources["tool_use"], self._variables | {"tools": []}, self._added)  # It may loop.
