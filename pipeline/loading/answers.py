"""`loader.answer_texts`: from predicted token positions back to the text of a passage."""

from typing import Any

import torch

from pipeline.errors import ConfigError, listed
from pipeline.loading.batch import Batch
from pipeline.tokenization.reference import Reference


def span_field(config: dict[str, Any], field: str | None) -> str:
    names = [name for name, own in config["fields"].items() if own.keys() >= {"of", "start"} and field in (None, name)]
    if len(names) != 1:
        raise ConfigError(f"Say which span field is meant, as in answer_texts(..., field=...): {listed(names)}.")
    return names[0]


def answer_texts(batch: Batch, field: str, starts: Any, ends: Any, reference: Reference) -> list[str]:
    def column(key: str) -> Any:
        return batch[batch.naming.served(field + key)]

    numbers = (starts, ends, *map(column, ("_passage_start", "_passage_end", "_skipped")))
    answers = []
    for passage, start, end, first, last, skipped in zip(
        column(""), *(torch.as_tensor(each).tolist() for each in numbers), strict=True
    ):
        offsets = reference.character_spans(passage)[skipped:] if passage and first <= start <= end <= last else None
        answers.append(passage[offsets[start - first][0] : offsets[end - first][1]].strip() if offsets else "")
    return answers
