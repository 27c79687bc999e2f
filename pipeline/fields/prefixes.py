"""A text field's `prefix`: the tokens for a language or a task, put where the tokenizer's family has them."""

import re
from collections.abc import Callable
from string import Formatter

from pipeline.fields.values import BadValue

_LANGUAGE_OR_TASK = re.compile(
    r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}|__[a-z]+__|<\|([a-z]{2,3}|transcribe|translate)\|>"
)


def columns_in(prefix: list[str]) -> list[str]:
    return [column for token in prefix for _, column, _, _ in Formatter().parse(token) if column is not None]


def filled(token: str, record: dict[str, str]) -> str:
    return "".join(
        text + (record[column] if column is not None else "") for text, column, _, _ in Formatter().parse(token)
    )


def with_prefix(
    before: list[str],
    after: list[str],
    prefix: list[str],
    *,
    language_last: bool,
    token_id: Callable[[str], int | None],
) -> tuple[list[int], list[int]]:
    """The ids around a text. The prefix replaces the tokenizer's own language, and follows its first other token."""
    # Where NLLB's and mBART's files know no language, they have <unk> in its place.
    before, after = ([t for t in own if not _LANGUAGE_OR_TASK.fullmatch(t) and t != "<unk>"] for own in (before, after))
    if language_last:
        after += prefix
    else:
        first = [token for token in before[:1] if token not in prefix]
        before = [*first, *prefix, *(token for token in before[1:] if token not in prefix)]
    if unknown := [token for token in prefix if token_id(token) is None]:
        raise BadValue(f"the tokenizer has no token {unknown[0]!r}.\nCorrect it, or list it under special_tokens.")
    return [token_id(token) or 0 for token in before], [token_id(token) or 0 for token in after]
