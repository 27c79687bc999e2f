"""Fitted vocabularies, and the tokenizer.json that each field saves."""

import unicodedata

import pyarrow as pa
import pytest
from tokenizers import normalizers

from pipeline import PrepadError
from pipeline.tokenization.awkward import glued
from pipeline.tokenization.normalizing import normalized, normalizers_for
from tests.project import sentences
from tests.tokenization.families import sweep

KINDS = ["word", "char", "bpe", "unigram", "wordpiece"]


def write_splits(project, tokens=()):
    texts = {split: ["x" + text for text in glued(1000, seed, tokens)] for seed, split in enumerate(("train", "test"))}
    files = {split: project.write(f"{split}.jsonl", [{"text": text} for text in own]) for split, own in texts.items()}
    return texts, {"splits": files, "batching": {"max_frames": 4096}}


@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fitted_tokenizer_json_gives_the_stored_ids_and_never_the_pad_id(project, kind, lowercase):
    texts, settings = write_splits(project)
    tokenizer = {"kind": kind, "lowercase": lowercase, "vocab_size": 1000}
    project.build(fields={"text": {"type": "text", "tokenizer": tokenizer}}, **settings)
    saved = project.tokenizer()
    assert [saved.id_to_token(number) for number in range(4)] == ["<pad>", "<unk>", "<bos>", "<eos>"]
    for split, own in texts.items():
        stored = project.column("text_ids", split)
        assert stored == [encoding.ids for encoding in saved.encode_batch(own)]
        assert not {0, 2, 3} & {token for ids in stored for token in ids} and "slow" not in project.summary


@pytest.mark.parametrize("kind", KINDS)
def test_each_field_s_saved_tokenizer_holds_its_own_settings_and_the_special_tokens(project, kind):
    special = ["<2de>", "[MASK]", "[MASK]s", "<mask>"]
    texts, settings = write_splits(project, [*special, "<MASK>"])
    own = {"type": "text", "tokenizer": {"kind": kind, "vocab_size": 1000, "special_tokens": special, "blank": True}}
    shared = {"type": "text", "column": "text", "tokenizer": {"kind": "shared", "field": "text"}}
    fields = {
        "text": own | {"bos": True, "lowercase": True, "normalize": "NFKC"},
        "cut": shared | {"eos": True, "max_length": 6, "normalize": "NFD"},
        "pair": shared | {"column": ["text", "text"], "bos": True, "eos": True, "max_length": 20},
    }
    project.build(fields=fields, **settings)
    for name in fields:
        saved = project.tokenizer(name)
        encoded = saved.encode_batch([(text, text) if name == "pair" else text for text in texts["test"]])
        assert project.column(f"{name}_ids", "test") == [encoding.ids for encoding in encoded]
    assert project.column("pair_type_ids", "test", "pair_mask") == [encoding.type_ids for encoding in encoded]
    assert project.tokenizer().encode("<2de>[MASK]s[MASK]").ids == [2, 5, 7, 6]
    assert project.cli("verify", "data", "--json")["ok"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_tokenizer_decodes_a_padded_row_to_its_text(project, kind):
    texts = ["one two three", "two"]
    field = {"type": "text", "tokenizer": {"kind": kind}, "bos": True, "eos": True}
    project.build(project.write("train.txt", texts), {"text": field})
    (batch,) = project.loader()
    assert project.tokenizer().decode_batch(batch.text_ids.tolist()) == texts
    assert "<bos>" in project.cli("show", "data", "--json")[0]["examples"][0]["fields"]["text"]["text"]


def test_special_tokens_are_not_counted_as_text_and_keep_their_word_s_tag(project):
    project.write("a.jsonl", [{"text": ["<2de>", "b", "a<2de>a"], "tags": ["O", "X", "Y"]}])
    text = {"type": "text", "tokenizer": {"kind": "word", "special_tokens": ["<2de>"]}}
    project.build("a.jsonl", {"text": text, "tags": {"type": "tags", "of": "text"}})
    assert project.column("text_ids") == [[4, 6, 5, 4, 5]] and project.column("tags") == [[0, 1, 2, -100, -100]]


@pytest.mark.parametrize("token", ["", "a b", "<pad>"])
def test_a_special_token_that_cannot_be_kept_whole_is_refused(project, token):
    with pytest.raises(PrepadError, match=r"tokenizer\.special_tokens: .* cannot be one"):
        project.build(fields={"text": {"type": "text", "tokenizer": {"kind": "bpe", "special_tokens": [token]}}})


@pytest.mark.parametrize("form", [None, "NFC", "NFKC", "NFD", "NFKD"])
def test_lowercase_and_normalize_equal_the_normalizers_that_are_saved(form):
    composed = [unicodedata.normalize("NFD", chr(point)) for point in range(0x10000, 0x20000)]
    texts = [*sweep(3), *glued(3000, 1), *(text for text in composed if len(text) > 1)]
    saved = normalizers.Sequence(normalizers_for(lowercase=form is None, form=form))
    ours = normalized(pa.array(texts, pa.large_string()), lowercase=form is None, form=form)
    assert ours.to_pylist() == list(map(saved.normalize_str, texts))
    assert normalized(pa.array(["ΟΔΟΣ ΣΑ"], pa.large_string()), lowercase=True).to_pylist() == ["οδος σα"]


def test_a_vocabulary_runs_by_falling_count_then_spelling_and_knows_only_train(project):
    splits = {
        "train": project.write("a.txt", ["b a c c <pad>", "c b a d"]),
        "test": project.write("b.txt", ["a new <unk>"]),
    }
    project.build(splits=splits)
    assert project.column("text_ids") == [[6, 5, 4, 4, 7], [4, 6, 5, 8]]
    assert project.column("text_ids", "test") == [[5, 1, 1]]
    project.build(
        splits=splits, fields={"text": {"type": "text", "tokenizer": {"kind": "word", "min_count": 3, "blank": True}}}
    )
    assert project.tokenizer().get_vocab() == {"<pad>": 0, "<unk>": 1, "<bos>": 2, "<eos>": 3, "<blank>": 4, "c": 5}


def test_counts_that_spill_to_several_files_add_up(project, monkeypatch):
    project.build(project.write("train.txt", sentences(3000)))
    expected = project.tokenizer().get_vocab()
    monkeypatch.setattr("pipeline.tokenization.counting._MERGE_ROWS", 100)
    for module in ("sources.formats.streams", "sources.reading"):
        monkeypatch.setattr(f"pipeline.{module}.BLOCK_BYTES", 5000)
    project.build(project.write("train.txt", sentences(3000)[::-1]))
    assert any(project.root.glob("results/.prepad/counts/*/counts-2.arrow"))
    assert project.tokenizer().get_vocab() == expected


def test_jieba_segments_before_counting(project):
    import jieba

    texts = ["我们在港口等渡轮。", "渡轮 中午出发"]
    project.build(project.write("a.txt", texts), {"text": {"type": "text", "tokenizer": {"kind": "jieba"}}})
    assert project.texts() == [" ".join(" ".join(jieba.cut(text)).split()) for text in texts]


def test_after_jieba_s_segmentation_the_saved_tokenizer_gives_the_stored_ids(project):
    import jieba

    field = {"type": "text", "tokenizer": {"kind": "jieba", "special_tokens": ["<2en>"]}, "normalize": "NFKC"}
    project.build(project.write("a.txt", ["<2en>渡轮１２点出发"]), {"text": field})
    assert project.column("text_ids") == [
        project.tokenizer().encode("<2en>" + " ".join(jieba.cut("渡轮１２点出发"))).ids
    ]
