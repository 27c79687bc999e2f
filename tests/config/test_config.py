import pytest

from pipeline import PrepadError
from pipeline.graph.build import load_config

TEXT = {"type": "text"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batching": {"max_frame": 9}}, "datasets.data.batching.max_frame: unknown key. Did you mean 'max_frames'"),
        ({"batching": {"max_frames": 0}}, "batching.max_frames: 0 is not valid.*>= 1"),
        ({"batching": {"max_frames": True}}, "batching.max_frames: True is not valid"),
        ({"batching": {}}, "give max_frames"),
        ({"batching": {"max_frames": 9, "batch_size": 2}}, "not both"),
        ({"lazy": "proces"}, "lazy: 'proces' is not valid here. Did you mean 'process'"),
        ({"fields": {"a": {"type": "txt"}}}, "fields.a.type: .*Did you mean 'text'"),
        ({"fields": {"a": TEXT | {"tokenizer": "gpt2"}}}, "tokenizer: expected a mapping such as {kind: word}"),
        ({"fields": {"a": TEXT | {"tokenizer": {"kind": "pretrained"}}}}, "tokenizer.name: this key is required"),
        (
            {"fields": {"a": TEXT | {"tokenizer": {"kind": "shared", "field": "b"}}}},
            "'b' is not a field with a tokenizer",
        ),
        ({"fields": {"a": {"type": "label"}}}, "at least one text"),
        ({"fields": {"a": TEXT, "a_ids": {"type": "label"}}}, "two things would be served as 'a_ids'"),
        ({"fields": {"a": {"type": "chat"}}}, "needs its model's tokenizer"),
        ({"rename": {"text_id": "x"}}, "rename.text_id: .*Did you mean 'text_ids'"),
        ({"splits": {"../up": "a"}}, "may hold only letters"),
        ({"splits": {"a": "a", "b": "b"}}, "split named `train`"),
        ({"fields": {"a": TEXT | {"pad_value": 0.5}}}, "padded with an integer"),
        ({"fields": {"a": {"type": "array", "pad_value": "-inf"}}}, "must be a finite number"),
        ({"holdout": {"a": 0.6, "b": 0.4}}, "less than 1"),
        ({"read": {"encoding": "utf9"}}, "not a text encoding"),
        ({"fields": {"a": TEXT, "b": TEXT}, "batching": {"pack": {"length": 8}}}, "exactly one field"),
    ],
)
def test_a_bad_setting_is_named_by_its_path(project, settings, message):
    with pytest.raises(PrepadError, match=message):
        project.build(**settings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("datasets: {}\ndatasets: {}\n", "line 2: .*given twice"),
        ("datasets:\n\ta: 1\n", "line 2: not valid YAML"),
        ("", "expected a mapping"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "[" * 5000, "nested far too deeply"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 30}]\n" for n in range(9)), "aliases"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(project, content, message):
    with pytest.raises(PrepadError, match=message):
        load_config(project.write("config.yaml", content))


def test_yaml_words_and_padded_numbers_stay_as_typed(project):
    fields = "{no: {type: text, eos: yes}, y: {type: label, classes: [no, on, 007, 12:30]}}"
    project.write(
        "c.yaml",
        f"\ufeffdatasets:\r\n  2024: {{splits: {{train: a}}, fields: {fields}, batching: {{max_frames: 8_192}}}}",
    )
    dataset = load_config("c.yaml").datasets["2024"]
    assert dataset.fields["no"]["eos"] and dataset.fields["y"]["classes"] == ["no", "on", "007", "12:30"]
    assert dataset.batching.max_frames == 8192
