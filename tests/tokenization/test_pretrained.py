"""Pretrained tokenizers, from their files to stored ids, against `tokenizers` and `AutoTokenizer`."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pipeline import PrepadError
from pipeline.tokenization.awkward import glued
from tests.project import BERT, GPT2, ROBERTA, T5, pretrained, sentences
from tests.tokenization.families import LLAMA_3, XLMR

WAV2VEC2 = "facebook/wav2vec2-base-960h"


def copied(project, hub, name, *files):
    hub(GPT2)  # It skips without the hub.
    (project.root / "model").mkdir()
    for file in files:
        shutil.copy(hf_hub_download(name, file), project.root / "model")
    return "model"


def assert_as_auto_tokenizer(project, name):
    from transformers import AutoTokenizer

    auto = AutoTokenizer.from_pretrained(name)
    texts = ["A " + text for text in glued(300, 5, list(auto.get_added_vocab())) if set(text).isdisjoint("\x1c\x1f")]
    project.write("train.jsonl", [{"text": text} for text in texts])
    project.build("train.jsonl", {"text": {"type": "text", "tokenizer": pretrained(name)}}, batching={"batch_size": 8})
    assert project.column("text_ids") == auto(texts)["input_ids"]
    vocabulary = project.manifest["fields"]["text"]["vocabulary"]
    assert vocabulary["size"] == len(auto) and auto.pad_token_id in (None, vocabulary["pad_id"])
    assert "have the reference's ids" in project.cli("verify", "data") and project.cli("show", "data")


@pytest.mark.parametrize("name", [WAV2VEC2, "facebook/bart-large-cnn", "dslim/bert-base-NER"])
def test_a_hub_repository_with_other_files_loads_as_with_auto_tokenizer(project, hub, name):
    hub(GPT2)
    assert_as_auto_tokenizer(project, name)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (XLMR, ["sentencepiece.bpe.model", "config.json"]),
        (GPT2, ["vocab.json", "merges.txt", "config.json"]),
        (T5, ["spiece.model", "config.json"]),
    ],
)
def test_a_folder_without_a_tokenizer_json_gives_its_model_s_ids(project, hub, name, files):
    assert_as_auto_tokenizer(project, copied(project, hub, name, *files))


def test_a_ctc_vocabulary_that_changes_case_and_has_long_tokens(project):
    vocabulary = {token: number for number, token in enumerate(["[PAD]", "[UNK]", "|", *"ABCEHILOST", "TH"])}
    project.write("model/vocab.json", json.dumps(vocabulary))
    config = {"tokenizer_class": "Wav2Vec2CTCTokenizer", "unk_token": "[UNK]", "pad_token": "[PAD]"}
    project.write("model/tokenizer_config.json", json.dumps(config | {"do_lower_case": True}))
    assert_as_auto_tokenizer(project, "model")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"sentencepiece.bpe.model": "x"}, "does not tell how its model uses it.*\n.*config.json"),
        ({"vocab.txt": "a"}, "does not tell how its model uses it"),
        ({"vocab.txt": "<unk>\nA", "tokenizer_config.json": '{"tokenizer_class": "EsmTokenizer"}'}, "only as Python"),
        ({"vocab.json": "{", "config.json": '{"model_type": "wav2vec2"}'}, "transformers cannot make one"),
        ({"config.json": "{}"}, "there is no tokenizer.json here"),
    ],
)
def test_a_tokenizer_whose_ids_cannot_be_vouched_for_is_refused(project, files, message):
    for name, content in files.items():
        project.write(f"model/{name}", content)
    with pytest.raises(PrepadError, match=message):
        project.build(project.write("a.txt", ["a"]), {"text": {"type": "text", "tokenizer": pretrained("model")}})


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"50257": {"content": "<|im_end|>", "special": True}}}),
        ("tokenizer_config.json", {"pad_token": "[PAD]", "additional_special_tokens": ["<|im_end|>", "<b>"]}),
        ("special_tokens_map.json", {"sep_token": {"content": "<|im_end|>", "lstrip": True, "normalized": False}}),
        ("added_tokens.json", {"<b>": 50258, "<|im_end|>": 50257}),
    ],
)
def test_a_token_that_only_the_config_names_is_one_id(project, hub, file, content):
    project.write(f"{copied(project, hub, GPT2, 'tokenizer.json', 'config.json')}/{file}", json.dumps(content))
    assert_as_auto_tokenizer(project, "model")
    assert len(project.tokenizer().encode("<|im_end|>").ids) == 1


def with_template(hub, single, pair):
    tokenizer = Tokenizer.from_file(hub(BERT))
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("[CLS]", 101), ("[SEP]", 102)])
    tokenizer.save("template.json")
    return "template.json"


@pytest.mark.parametrize("name", [GPT2, BERT, ROBERTA, T5, "second first"])
def test_special_tokens_truncation_and_pairs_equal_the_reference(project, hub, name):
    path = hub(name) if "/" in name else with_template(hub, "$A [SEP]", "[CLS] $B:1 [SEP]:1 $A [SEP]")
    pairs = list(zip(sentences(300, 1, 12), sentences(300, 2, 12), strict=True))
    project.write("train.jsonl", [{"a": a, "b": b} for a, b in pairs])
    for limit in (16, 17):
        single = {"type": "text", "column": "a", "tokenizer": pretrained(path), "max_length": limit}
        project.build("train.jsonl", {"one": single, "two": single | {"column": ["a", "b"]}})
        reference = Tokenizer.from_file(path)
        reference.enable_truncation(limit)
        assert project.column("one_ids") == [reference.encode(a).ids for a, _ in pairs]
        assert project.column("two_ids") == [reference.encode(*pair).ids for pair in pairs]
        assert project.column("two_type_ids", mask="two_mask") == [reference.encode(*pair).type_ids for pair in pairs]


def test_a_template_that_repeats_its_text_is_refused(project, hub):
    field = {"type": "text", "tokenizer": pretrained(with_template(hub, "$A [SEP] $A", "$A $B"))}
    with pytest.raises(PrepadError, match="leaves a text out or repeats it"):
        project.build(project.write("a.txt", ["a"]), {"text": field})


def test_a_large_file_is_examined_in_another_process_with_the_same_result(project, hub):
    field = {"type": "text", "tokenizer": pretrained(hub(LLAMA_3))}
    specs = []
    for count in (10, 12_000):
        shutil.rmtree("results", ignore_errors=True)
        project.build(project.write("a.txt", sentences(count)), {"text": field}, batching={"max_frames": 16384})
        specs.append(next(project.root.glob("results/.prepad/*/*/spec.json")).read_bytes())
    assert specs[0] == specs[1]
    assert project.column("text_ids") == [each.ids for each in project.tokenizer().encode_batch(sentences(12_000))]
    project.write("cut.json", Path(hub(LLAMA_3)).read_bytes()[:-100])
    with pytest.raises(PrepadError, match=r"cut\.json: not a tokenizer\.json"):
        project.build("a.txt", {"text": {"type": "text", "tokenizer": pretrained("cut.json")}})


def test_padding_and_truncation_saved_in_a_tokenizer_file_are_ignored(project, hub):
    tokenizer = Tokenizer.from_file(hub(BERT))
    expected = tokenizer.encode("one two three four five").ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=32)
    tokenizer.save("saved.json")
    project.build(
        project.write("a.txt", ["one two three four five"]),
        {"text": {"type": "text", "tokenizer": pretrained("saved.json")}},
    )
    assert project.column("text_ids") == [expected]


def test_eos_is_not_doubled_and_counts_as_data_when_it_is_also_the_pad_id(project, hub):
    project.write("train.txt", ["("])
    project.build(fields={"text": {"type": "text", "tokenizer": pretrained(hub(T5)), "eos": True}})
    assert project.column("text_ids")[0].count(1) == 1
    field = {"type": "text", "tokenizer": pretrained(hub(GPT2)), "eos": True, "pad_to": 4, "labels": "causal"}
    project.build(fields={"text": field})
    (batch,) = project.loader()
    assert batch.text_ids.tolist() == [[7, 50256, 50256, 50256]]
    assert batch.text_mask.tolist() == [[True, True, False, False]]
    assert batch.labels.tolist() == [[-100, 50256, -100, -100]]


def test_id_70000_and_label_minus_100_come_back_unchanged(project):
    tokenizer = Tokenizer(models.WordLevel({f"t{n}": n for n in range(70_001)}, unk_token="t1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("big.json")
    project.write("a.jsonl", [{"text": "t70000 t65536", "label": -100}, {"text": "t5", "label": 0}])
    for shard_format in ("arrow", "pt"):
        fields = {"text": {"type": "text", "tokenizer": pretrained("big.json")}, "label": {"type": "label"}}
        project.build("a.jsonl", fields, shards={"format": shard_format})
        assert (project.column("text_ids"), project.column("label")) == ([[70_000, 65_536], [5]], [-100, 0])


def test_a_sentencepiece_model_gives_its_own_ids(project):
    import sentencepiece

    texts = sentences(200)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix="m", vocab_size=22, minloglevel=2
    )
    project.build(
        project.write("a.txt", texts), {"text": {"type": "text", "tokenizer": pretrained("m.model"), "eos": True}}
    )
    assert project.column("text_ids") == sentencepiece.SentencePieceProcessor("m.model").encode(texts, add_eos=True)
    assert project.cli("show", "data", "--row", 0, "--json")[0]["examples"][0]["fields"]["text"]["text"] == texts[0]
