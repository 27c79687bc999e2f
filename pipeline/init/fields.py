"""Guess which columns make the fields of a task."""

import re
from typing import Any

from pipeline.fields.label import sorted_classes
from pipeline.fields.values import is_missing, spelled_class
from pipeline.init.column_kinds import TARGET, given, is_unspaced, kind_of, words_for
from pipeline.init.sampling import Columns, Sample
from pipeline.sources.rows import FILE, FOLDER

Settings = dict[str, Any]
_CLASSES = "label", "multilabel", "number"
_MAIN_TARGETS = "label", "labels", "gold_label", "final_decision", "ner_tags", "tags", "score"
_TEXTS = "text", "sentence", "transcript", "transcription", "content", "words", "tokens"
_ENCODER = "google-bert/bert-base-uncased"
_CONTEXTS = "question", "question.stem", "ctx", "startphrase", "goal", "sentence", "premise", "context"
_CHOICES = "choices.text", "choices", "question.choices", "endings", "options"
_SOURCES_AND_TARGETS = (
    ("source", "target"),
    ("src", "tgt"),
    ("article", "highlights"),
    ("article", "abstract"),
    *((source, "summary") for source in ("document", "article", "dialogue", "text")),
    ("input", "output"),
)
_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    *(("question", other) for other in ("sentence", "passage", "context", "contexts")),
)


def columns_used(fields: dict[str, Settings]) -> set[str]:
    """And other words of their settings."""
    values = [value for name, settings in fields.items() for value in ({"column": name} | settings).values()]
    return {str(each) for value in values for each in (value if isinstance(value, list) else [value])}


def _among(pairs: tuple[tuple[str, str], ...], names: list[str]) -> list[str] | None:
    spelled = {name.lower(): name for name in names}
    return next(([spelled[a], spelled[b]] for a, b in pairs if a in spelled and b in spelled), None)


def _targets(kinds: dict[str, str], columns: Columns) -> list[str]:
    """Those that are named as such, if any is."""
    found = [name for name, kind in kinds.items() if kind in (*_CLASSES, "tags")]
    if any(kinds[name] == "tags" for name in found):
        main = next(
            ([name] for name in _MAIN_TARGETS if kinds.get(name) == "tags"), [n for n in found if kinds[n] == "tags"]
        )
        return main + [name for name in found if kinds[name] == "label" and TARGET.search(name)]
    main = [name for each in _MAIN_TARGETS for name in found if name.lower() == each][:1]
    found = main or [name for name in found if TARGET.search(name)] or found

    def class_count(*names: str) -> int:
        return len(set(map(str, zip(*(columns[name] for name in names), strict=True))))

    if found and all(re.fullmatch(r"column\d+", name) for name in found):  # Only one of a headerless table is meant.
        return [min(found, key=lambda name: (kinds[name] != "number", class_count(name)))]
    # A class may be there twice, as its number and its name.
    return [
        name
        for name in found
        if name == found[0] or not class_count(name) == class_count(name, found[0]) == class_count(found[0])
    ]


def _field_name(column: str, taken: dict[str, Settings]) -> str:
    name = "label" if column in (FILE, FOLDER) else re.sub(r"\W+", "_", column.lower()).strip("_")[:60] or "field"
    name = re.sub(r"^(\d+)_(.+)", r"\2\1", name)
    while name in taken or name in ("row", "labels"):
        name += "_"
    return name


def _fitted_tokenizer(values: list[Any]) -> Settings:
    is_spaced = any(" " in str(value) for value in values[:200]) or str(values[0]).isascii()
    return {"kind": "word" if is_spaced and not is_unspaced(values) else "char"}


def _token_fields(columns: Columns, column: str, tokenizer: Settings | None) -> dict[str, Settings]:
    mask = next((name for name in ("loss_mask", "completion_mask", "assistant_masks") if name in columns), None)
    has_labels = "labels" in columns and isinstance(columns["labels"][0], list)
    loss = {"labels": "labels"} if has_labels else {"loss_mask": mask} if mask else {"labels": "causal"}
    label = next((name for name in ("label", "labels") if name in columns and kind_of(name, columns) == "label"), None)
    own = {"type": "tokens", "column": column} | ({"tokenizer": tokenizer} if tokenizer else {})
    return {"input": own, "label": {"type": "label", "column": label}} if label else {"input": own | loss}


def question_fields(columns: Columns, tokenizer: Settings | None) -> dict[str, Settings]:
    """For answers that are a span of a passage, or one of some choices. Empty for other data."""
    own = tokenizer or {"kind": "pretrained", "name": _ENCODER}
    if {"question", "context"} <= columns.keys() and (
        "answers.answer_start" in columns or _has_offsets(columns.get("answers"))
    ):
        text: Settings = {"type": "text", "column": ["question", "context"], "tokenizer": own}
        text |= {"max_length": 384, "stride": 128}
        answer = {"type": "span", "of": "text", "start": "answers.answer_start", "text": "answers.text"}
        return {"text": text, "answer": answer} | ({"id": {"type": "string"}} if "id" in columns else {})
    context = next((name for name in _CONTEXTS if isinstance(columns.get(name, [0])[0], str)), None)
    several = [name for name in columns if re.fullmatch(r"(ending|choice|option|sol|answer|op)_?[\dA-Da-d]", name)]
    listed = next((name for name in _CHOICES if isinstance(columns.get(name, [0])[0], list)), None)
    listed = f"{listed}.text" if listed and isinstance(columns[listed][0][0], dict) else listed
    if not context or not (listed or len(several) > 1):
        return {}
    fields = {"choices": {"type": "choices", "context": context, "column": listed or several, "tokenizer": own}}
    label = next((name for name in ("label", "answerKey", "answer", "cop") if name in columns), None)
    return fields | ({"label": {"type": "label", "column": label}} if label else {})


def _has_offsets(answers: list[Any] | None) -> bool:
    return any(
        isinstance(own, list) and own and isinstance(own[0], dict) and "answer_start" in own[0] for own in answers or ()
    )


def repeated_positives(fields: dict[str, Settings], columns: Columns) -> list[str]:
    """Texts without labels are trained with each other as negatives, so none should come twice in a batch."""
    texts = [
        settings.get("column", name)
        for name, settings in fields.items()
        if settings["type"] == "text" and "labels" not in settings
    ]
    has_repeats = len(texts) == len(fields) > 1 and any(
        len(set(map(str, columns[name]))) < len(columns[name]) for name in texts
    )
    return list(fields) if has_repeats else []


def plain_fields(columns: Columns, tokenizer: Settings | None, sound: Settings | None) -> dict[str, Settings]:
    """For all but conversations. Empty if no column looks like a sequence."""
    kinds = {name: kind for name in columns if (kind := kind_of(name, columns))}
    if ids := next((name for name in ("input_ids", *kinds) if kinds.get(name) == "tokens"), None):
        return _token_fields(columns, ids, tokenizer)
    kinds = ({sound["column"]: "audio"} | kinds | {sound["column"]: "audio"}) if sound else kinds
    sounds = [name for name, kind in kinds.items() if kind in ("audio", "array")]
    texts = [name for name, kind in kinds.items() if kind in ("text", "document")]
    targets, fields = _targets(kinds, columns), dict[str, Settings]()

    def add(name: str, column: str | list[str], kind: str, **more: Any) -> str:
        fields[name] = {"type": kind} | ({} if column == name else {"column": column}) | more
        return name

    def add_text(name: str, column: str | list[str], **more: Any) -> str:
        first = column if isinstance(column, str) else column[0]
        owner = next((other for other, settings in fields.items() if "tokenizer" in settings), None)
        own = tokenizer or ({"kind": "char", "blank": True} if sounds else _fitted_tokenizer(given(columns[first])))
        kind = kinds[first] if isinstance(column, str) else "text"
        return add(name, column, kind, tokenizer={"kind": "shared", "field": owner} if owner else own, **more)

    for column in sounds[:1]:
        add(
            "audio" if kinds[column] == "audio" else _field_name(column, fields),
            column,
            kinds[column],
            **{k: v for k, v in (sound or {}).items() if k != "column"},
        )
        named = [name for name in (*_TEXTS, "wrd") if isinstance(next(iter(given(columns.get(name, []))), None), str)]
        kinds |= dict.fromkeys(named, "text")
        texts = named[:1] or [name for name in texts if "|" not in str(columns[name][0])][-1:]
        targets = [name for name in targets if name == "label" or (not texts and TARGET.search(name))]
    languages = [name for name in texts if re.fullmatch(r"translation\.\w+|[a-z]{2}|column[12]", name)]
    translation = languages if len(languages) == 2 and not targets else None
    if sides := not sounds and (_among(_SOURCES_AND_TARGETS, texts) or translation):
        add_text("source", sides[0])
        add_text("target", sides[1], bos=not tokenizer, eos=True, labels="teacher_forcing")
        return fields
    if targets and (pair := _among(_PAIRS, texts) or (texts if len(texts) == 2 and not sounds else None)):
        add_text("text", pair)
    else:
        main = [name for name in _TEXTS if name in texts][:1]
        for column in main or texts:
            add_text(_field_name(column, fields), column)
    for column in targets if fields else ():
        of = {"of": _field_name(str(words_for(column, columns)), {})} if kinds[column] == "tags" else {}
        commas = kinds[column] == "number" and any("," in value for value in columns[column] if isinstance(value, str))
        add(_field_name(column, fields), column, kinds[column], **of, **({"decimal": ","} if commas else {}))
    return fields


def allow_for_all_splits(name: str, settings: Settings, samples: dict[str, Sample]) -> None:
    """Make a field optional if some rows lack it, and list its classes if the training split does not have them all."""
    column, kind = settings.get("column", name), settings["type"]
    if kind in ("chat", "span", "choices") or isinstance(column, list):
        return
    by_split = {split: sample.columns.get(column, [None]) for split, sample in samples.items()}
    blank = ("",) if kind in ("label", "number", "audio", "array") else ()
    if any(is_missing(value) or value in blank for values in by_split.values() for value in values):
        settings["optional"] = True
    if kind not in ("label", "multilabel", "tags") or any(column in sample.class_names for sample in samples.values()):
        return

    def items(value: Any) -> list[Any]:
        return (
            value
            if isinstance(value, list)
            else str(value).split("," if kind == "multilabel" else None)
            if kind != "label"
            else [value]
        )

    names = {
        split: [spelled_class(item) for value in given(own) for item in items(value)] for split, own in by_split.items()
    }
    classes = {split: set(own) - {"", "-100"} for split, own in names.items()}
    union, first = set().union(*classes.values()), next(iter(names.values()))
    # -1, 0 and 1 may be three sentiments. Then -1 is not rare.
    is_mark = {"-1"} in classes.values() or {"0", "2"} <= union or 20 * first.count("-1") < len(first)
    if kind == "label" and (
        mark := "-" if "-" in union else "-1" if "-1" in union and "-2" not in union and is_mark else None
    ):
        settings["unlabelled"], union = mark if mark == "-" else -1, union - {mark}
    if union - set(first):
        settings["classes"] = sorted_classes(union)
