"""The fast paths against `tokenizers` itself."""

import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from pipeline.config.fields import Pretrained
from pipeline.tokenization import encoder as encoder_module
from pipeline.tokenization.byte_level import ByteLevelEngine
from pipeline.tokenization.cuts import _SPLIT_PATTERNS
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.reference import Reference
from pipeline.tokenization.unigram import UnigramEngine
from tests.project import BERT, GPT2, ROBERTA, SMOL, T5, pretrained, sentences

XLMR, PYTHIA = "FacebookAI/xlm-roberta-base", "EleutherAI/pythia-70m"
ENGINES = {
    **dict.fromkeys((GPT2, ROBERTA, SMOL, PYTHIA), ByteLevelEngine),
    **dict.fromkeys((T5, XLMR), UnigramEngine),
    **dict.fromkeys((BERT, "google-bert/bert-base-cased")),
}
PIECES = [
    *[" "] * 12,
    *"\t\n\r\x0b\x0c\x1c\x1f\x00\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u202f\u3000\ufeff\ufffd▁",
    *(
        "  ",
        "\r\n",
        "\n\n",
        " \n ",
        "'s",
        "'re",
        "'LL",
        "’t",
        "don't",
        "Hello",
        "the",
        "a",
        "I",
        "x",
        "12",
        "3.5",
        "²",
        "٣",
    ),
    *',.;:!?"()[]<>-_#/\\',
    *(
        "...",
        "—",
        "“",
        "\u0301",
        "e\u0301",
        "é",
        "\u0308",
        "¨",
        "İ",
        "ß",
        "ΑΣ",
        "ﬁ",
        "Ａ",
        "\u0600",
        "\u0d4e",
        "\u088f",
        "\U000e0100",
    ),
    *("中", "文字", "一", "龥", "の", "한", "\u1112\u1161", "हिन्दी", "ไทย", "😀", "👩‍👩‍👧", "🇩🇪", "a" * 120),
    *(
        "<|endoftext|>",
        "<|im_start|>",
        "<s>",
        "</s>",
        "<mask>",
        "<pad>",
        "<unk>",
        "<eos>",
        "[CLS]",
        "[MASK]",
        "<extra_id_0>",
    ),
]


def awkward(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(0, 12))) for _ in range(count)]


def sweep(gap="  "):
    """Each code point in a few contexts. The planes that are wholly unassigned or private are sampled."""
    step = 1 if os.environ.get("PREPAD_SLOW_TESTS") else 97
    sparse = [*range(0x3400, 0xA000, step), *range(0xAC00, 0xD700, step), *range(0x20000, 0x110000, step)]
    points = [*range(0x3400), *range(0xA000, 0xAC00), *range(0xD700, 0xD800), *range(0xE000, 0x20000), *sparse]
    return [f"{c}'s a{c} b {c}{gap}1{c}, c" for c in map(chr, points)]


def assert_exact(path, texts):
    encoder, reference = Encoder(Pretrained(name=""), {"tokenizer.json": Path(path)}), Tokenizer.from_file(str(path))
    for start in range(0, len(texts), 20_000):  # Later blocks meet what earlier ones left in the cache.
        block = texts[start : start + 20_000]
        ids = encoder.encode(pa.array(block, pa.large_string()))
        expected = (encoding.ids for encoding in reference.encode_batch_fast(block, add_special_tokens=False))
        assert [text for row, text in enumerate(block) if ids[row].tolist() != next(expected)][:3] == []
    return encoder


@pytest.fixture
def engines(monkeypatch):
    """The kinds of engine that have run. One that fails to load would otherwise go unnoticed."""
    used = set()
    for kind in (ByteLevelEngine, UnigramEngine):
        monkeypatch.setattr(
            kind, "__call__", lambda self, texts, call=kind.__call__: used.add(type(self)) or call(self, texts)
        )
    return used


@pytest.mark.parametrize("name", ENGINES)
def test_ids_equal_the_reference_on_every_code_point_and_on_awkward_strings(hub, engines, name):
    gap = " " if name == PYTHIA else "  "  # Two spaces are an added token there, which the engine would hand on.
    assert assert_exact(hub(name), awkward(25_000) + sweep(gap)).cuts is not None
    assert engines == {ENGINES[name]} - {None}


def test_nothing_that_nfc_composes_reaches_gigatoken(hub, engines):
    decomposed = (normalizers.NFD().normalize_str(chr(point)) for point in range(0x20000) if point >> 11 != 27)
    assert_exact(hub(PYTHIA), [f"a {text}b" * 3 for text in decomposed if len(text) > 1])
    assert engines == {ByteLevelEngine}


@pytest.mark.parametrize("seed", range(8))
def test_the_unigram_search_breaks_ties_and_rounds_as_the_reference_does(tmp_path, seed):
    """Few letters and few scores make paths tie, exactly or but for rounding. Some letters are unknown."""
    rng = random.Random(seed)
    tokens = ["".join(rng.choices("ab中▁x", [9, 9, 9, 1, 1], k=rng.randint(1, 4))) for _ in range(60)]
    vocabulary = [("<unk>", 0.0), *((token, -rng.choice([0.1, 0.2, 0.3, 0.7, 1 / 3])) for token in tokens)]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=0))
    tokenizer.normalizer = normalizers.Lowercase() if seed % 4 > 1 else None
    splitters = [pre_tokenizers.WhitespaceSplit()] * (seed % 2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splitters, pre_tokenizers.Metaspace()])
    tokenizer.add_tokens([AddedToken("Zz", normalized=True), AddedToken("!", lstrip=True, normalized=False)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    units, weights = [*"ab中 ▁\txAé!", "ZZ", "<unk>"], [90, 90, 90, 9, 3, 3, 9, 3, 9, 0.3, 0.3, 0.3]
    texts = ["".join(rng.choices(units, weights, k=rng.choice([0, 1, 2, 5, 200]))) for _ in range(1000)]
    reference = Reference(tmp_path / "tokenizer.json")
    for block in (texts, [*texts[:50], "ab" * 5000], [""], ["", " "] * 40):
        ids = UnigramEngine(reference)(pa.array(block, pa.large_string()))
        expected = [encoding.ids for encoding in reference.tokenizer.encode_batch_fast(block)]
        assert [ids[row].tolist() for row in range(len(ids))] == expected


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_blocks_of_empty_or_doubtful_rows_keep_their_rows_on_gigatoken(hub, name):
    reference = Reference(Path(hub(name)))
    engine = ByteLevelEngine(reference, reference.encode)
    for block in ([""], ["", ""], ["\uffff"], ["", "a\x04b 12", "<|endoftext|>", ""]):
        ids = engine(pa.array(block, pa.large_string()))
        assert [ids[row].tolist() for row in range(len(ids))] == [reference.tokenizer.encode(t).ids for t in block]


@pytest.mark.parametrize("name", [GPT2, SMOL])
@pytest.mark.parametrize("oddity", ["tokens outside the alphabet", "repeated merges"])
def test_a_bpe_file_that_was_extended_by_hand_stays_exact(hub, tmp_path, name, oddity):
    saved = json.loads(Path(hub(name)).read_bytes())
    model = saved["model"]
    if oddity == "repeated merges":
        model["merges"] += model["merges"][:3]
    else:
        model["vocab"] |= {token: number for number, token in enumerate(["\n", " the", "\x04"], len(model["vocab"]))}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert_exact(tmp_path / "tokenizer.json", ["in the things that are", "a\x04b", "b\n\n c"] * 6000)


def test_the_word_cache_is_exact_for_gpt2_too(hub, monkeypatch):
    monkeypatch.setattr(encoder_module, "_WORTH_AN_ENGINE", 10**12)
    assert_exact(hub(GPT2), awkward(10_000, seed=1))


def _split(pattern):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])


CONVERTED = normalizers.Sequence(
    [normalizers.NFKC(), normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), "▁")]
)
PIPELINES = {
    **{f"split {n}": (normalizers.NFC(), _split(each), [], True) for n, each in enumerate(sorted(_SPLIT_PATTERNS))},
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), [], True),
    "converted sentencepiece": (CONVERTED, pre_tokenizers.Metaspace(), [], True),
    "metaspace first": (None, pre_tokenizers.Metaspace(prepend_scheme="first"), [], True),
    "whitespace": (normalizers.NFKD(), pre_tokenizers.Whitespace(), [], True),
    "rstrip": (None, pre_tokenizers.ByteLevel(add_prefix_space=False), [AddedToken("<mask>", rstrip=True)], True),
    "runs of spaces": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False), [AddedToken("  ")], True),
    "token with a comma": (None, pre_tokenizers.BertPreTokenizer(), [AddedToken("a,")], True),
    "token with a space": (None, pre_tokenizers.Whitespace(), [AddedToken("a a")], False),
    "merges across words": (None, pre_tokenizers.Metaspace(split=False), [], False),
    "unknown pattern": (None, _split(r".{1,3}"), [], False),
    "prepend": (normalizers.Prepend("▁"), pre_tokenizers.Metaspace(), [], False),
    "no pre-tokenizer": (None, None, [], False),
}


def trained(path, normalizer, splitter, added=(), serve_with=None):
    tokenizer = Tokenizer(models.BPE(unk_token="?!", fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1200, special_tokens=["?!"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(awkward(2000, seed=2), trainer)
    tokenizer.add_tokens(list(added))
    tokenizer.pre_tokenizer = serve_with or splitter
    tokenizer.save(str(path))
    return path


@pytest.mark.parametrize("name", PIPELINES)
def test_other_pipelines_are_exact_and_fast_only_where_that_is_safe(tmp_path, name):
    *components, is_vouched_for = PIPELINES[name]
    encoder = assert_exact(trained(tmp_path / "tokenizer.json", *components), awkward(8000, seed=3))
    assert (encoder.cuts is not None) == is_vouched_for


def test_bpe_on_unsplit_text_is_cached_if_no_merge_crosses_a_word(tmp_path):
    unsplit = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    path = trained(tmp_path / "tokenizer.json", None, pre_tokenizers.Metaspace(), serve_with=unsplit)
    assert assert_exact(path, awkward(8000, seed=4)).cuts is not None


@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.parametrize("kind", ["word", "char", "bpe", "unigram", "wordpiece"])
def test_a_fitted_tokenizer_json_gives_the_stored_ids_and_never_the_pad_id(project, kind, lowercase):
    texts = {split: ["x" + text for text in awkward(1500, seed)] for seed, split in enumerate(("train", "test"))}
    splits = {split: project.write(f"{split}.jsonl", [{"text": text} for text in own]) for split, own in texts.items()}
    tokenizer = {"kind": kind, "lowercase": lowercase, "vocab_size": 1000}
    project.build(
        splits=splits, fields={"text": {"type": "text", "tokenizer": tokenizer}}, batching={"max_frames": 4096}
    )
    reference = project.tokenizer()
    assert [reference.id_to_token(number) for number in range(4)] == ["<pad>", "<unk>", "<bos>", "<eos>"]
    for split, own in texts.items():
        stored = project.column("text_ids", split)
        assert stored == [encoding.ids for encoding in reference.encode_batch(own)]
        assert not {0, 2, 3} & {token for ids in stored for token in ids}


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
    for module in ("readers.streams", "build.part_rows"):
        monkeypatch.setattr(f"pipeline.{module}.BLOCK_BYTES", 5000)
    project.build(project.write("train.txt", sentences(3000)[::-1]))
    assert project.tokenizer().get_vocab() == expected


@pytest.mark.parametrize("name", [GPT2, BERT, ROBERTA, T5])
def test_special_tokens_truncation_and_pairs_equal_the_reference(project, hub, name):
    pairs = list(zip(sentences(300, 1, 12), sentences(300, 2, 12), strict=True))
    project.write("train.jsonl", [{"a": a, "b": b} for a, b in pairs])
    for limit in (16, 17):
        single = {"type": "text", "column": "a", "tokenizer": pretrained(hub(name)), "max_length": limit}
        project.build("train.jsonl", {"one": single, "two": single | {"column": ["a", "b"]}})
        reference = Tokenizer.from_file(hub(name))
        reference.enable_truncation(limit)
        assert project.column("one_ids") == [reference.encode(a).ids for a, _ in pairs]
        assert project.column("two_ids") == [reference.encode(*pair).ids for pair in pairs]
        assert project.column("two_type_ids", mask="two_mask") == [reference.encode(*pair).type_ids for pair in pairs]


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


def test_jieba_segments_before_counting(project):
    import jieba

    texts = ["我们在港口等渡轮。", "渡轮 中午出发"]
    project.build(project.write("a.txt", texts), {"text": {"type": "text", "tokenizer": {"kind": "jieba"}}})
    assert project.texts() == [" ".join(" ".join(jieba.cut(text)).split()) for text in texts]
