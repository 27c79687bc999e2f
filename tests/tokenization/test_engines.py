"""The engines against `tokenizers` itself."""

import json
import random
import subprocess
import sys
import unicodedata
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from pipeline import PrepadError
from pipeline.tokenization.awkward import glued
from pipeline.tokenization.cuts import PATTERNS, find_row_cuts
from pipeline.tokenization.encoder import REFERENCE, Tally
from pipeline.tokenization.engines import Gigatoken, UnigramSearch, WordCache
from pipeline.tokenization.engines.base import reference_ids
from tests.project import BERT, GPT2, ROBERTA, SMOL, T5, pretrained, sentences
from tests.tokenization.families import (
    FLAN_T5,
    LAYOUTS,
    LLAMA_3,
    MODERNBERT,
    SLOW,
    XLMR,
    added_tokens,
    assert_exact,
    encoder_of,
    random_tokenizer,
    splits,
    sweep,
    trained,
    with_pattern,
)

PYTHIA = "EleutherAI/pythia-70m"
FIRST_ENGINES = {
    **dict.fromkeys((GPT2, ROBERTA, SMOL, PYTHIA, LLAMA_3, MODERNBERT), Gigatoken),
    **dict.fromkeys((T5, FLAN_T5, XLMR), UnigramSearch),
    **dict.fromkeys((BERT, "google-bert/bert-base-multilingual-cased"), WordCache),
}


def only(engine, tally):
    return not tally.fallbacks and [name for name, size in tally.bytes.items() if size] == [engine.name]


def chinese(count, seed, words=("中国", "人民", "的", "了", "我们", "卡拉", "OK", "发展", "天天中彩票", "龥", "一")):
    """Phrases of common words and of any ideographs, among everything that may touch them."""
    rng = random.Random(seed)
    others = [*"，。“ \n1aB'のカ\u0301々䷀㐀", "'s", "App", "<|im_end|>", "\x01"]
    units, weights = [*words, *map(chr, rng.sample(range(0x4E00, 0xA000), 50)), *others], [40] * len(words) + [4] * 50
    weights += [3] * (len(others) - 1) + [0.1]
    return ["".join(rng.choices(units, weights, k=rng.randint(0, 25))) for _ in range(count)]


def hindi(count, seed):
    rng = random.Random(seed)
    units = [*"कखनरि्ा़ं", "ड़", "\u095c", "न\u093c", "हिन्दी", "।", *" " * 4, "\xa0", "  ", "\n", "a", "\u0984"]
    return ["".join(rng.choices(units, k=rng.randint(0, 30))) for _ in range(count)]


@pytest.mark.parametrize("name", FIRST_ENGINES)
def test_ids_equal_the_reference_on_code_points_and_on_awkward_strings(hub, name):
    tally = assert_exact(hub(name), glued(12_000, 1, added_tokens(hub(name))) + sweep(1 if name == LLAMA_3 else 3))
    assert not tally.fallbacks and tally.bytes[FIRST_ENGINES[name].name] > 50_000


@pytest.mark.parametrize("family", PATTERNS)
def test_each_pattern_runs_on_gigatoken_and_is_exact_in_every_script(hub, tmp_path, family):
    path = with_pattern(hub(LLAMA_3), family, tmp_path / "tokenizer.json")
    encoder, tokens = encoder_of(path), ["<|im_start|>", "<|im_end|>", "<think>"]
    assert_exact(path, glued(6000, 2, tokens) + sweep(3 if family == "Qwen" else 7), encoder)
    for texts in (chinese(3000, 1), hindi(3000, 1)):
        assert assert_exact(path, texts, encoder).bytes[Gigatoken.name] > 30_000
    engine = encoder._loaded[Gigatoken]
    assert vars(engine)["_by_phrases"] and vars(engine)["_by_words"]
    conversations = [f"<|im_start|>user\nहिन्दी {text} 中文 😀<|im_end|>\n" for text in sentences(100)]
    assert only(Gigatoken, assert_exact(path, conversations, encoder))


@pytest.mark.parametrize("seed", range(12))
def test_chinese_phrases_are_split_only_where_no_merge_could_join_them(tmp_path, seed):
    """A small vocabulary has many tokens that hold parts of characters. Some tokens come only as whole words."""
    patterns = list(PATTERNS.values())[seed % len(PATTERNS)]
    path = trained(tmp_path / "t.json", None, splits(patterns), texts=chinese(400, seed), ignore_merges=seed >= 6)
    saved = json.loads(path.read_bytes())
    for word in ("一一", "了龥", " 的一"):
        spelled = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(word)[0][0]
        saved["model"]["vocab"].setdefault(spelled, len(saved["model"]["vocab"]))
    path.write_text(json.dumps(saved))
    texts = [text.replace("\x01", "") for text in chinese(4000, seed)]
    assert only(Gigatoken, assert_exact(path, texts))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sentencepiece_style_bpe_runs_on_gigatoken_with_its_special_tokens(tmp_path, layout):
    added = [AddedToken("<s>", normalized=False), AddedToken("<|user|>", rstrip=True, normalized=False)]
    added += [AddedToken("[INST]", normalized=True)]
    path = trained(tmp_path / "t.json", *LAYOUTS[layout], added, byte_fallback=True)
    assert only(Gigatoken, assert_exact(path, glued(8000, 3, added_tokens(path)) + sweep(7)))


@pytest.mark.parametrize("seed", range(600 if SLOW else 45))
def test_random_tokenizer_files_are_exact_in_short_rows_and_in_stretches(tmp_path, seed):
    path = random_tokenizer(tmp_path / "tokenizer.json", seed)
    encoder = encoder_of(path)
    texts = [*encoder.spec.awkward_strings, *glued(2500, seed + 1, added_tokens(path))]
    texts = [text for text in texts if reference_takes(encoder, text)]
    assert_exact(path, texts, encoder)
    if cuts := encoder._row_cuts:
        whole = pa.array(
            [text for a, b in pairwise(texts) if reference_takes(encoder, text := f"{a} {b}")],
            pa.large_string(),
        )
        stretches, groups = cuts.split(whole, 1)
        assert np.array_equal(
            *(
                each.values
                for each in (reference_ids(encoder.spec, stretches).merged(groups), reference_ids(encoder.spec, whole))
            )
        )


def reference_takes(encoder, text):
    """It panics on some added tokens that strip the same white space."""
    try:
        encoder.spec.reference.ids([text])
    except PrepadError:
        return False
    return True


def test_nothing_that_nfc_composes_comes_out_wrong(hub, tmp_path):
    decomposed = (unicodedata.normalize("NFD", chr(point)) for point in range(0x20000) if point >> 11 != 27)
    texts = [f"a {text}b" * 3 for text in decomposed if len(text) > 1]
    for path in (hub(MODERNBERT), with_pattern(hub(LLAMA_3), "Qwen", tmp_path / "qwen.json")):
        assert not assert_exact(path, texts).fallbacks


def test_masks_and_runs_of_spaces_stay_on_gigatoken_with_modernbert(hub):
    assert only(Gigatoken, assert_exact(hub(MODERNBERT), ["[CLS] It is [MASK].[SEP]", "def f():\n    return  1"]))


@pytest.mark.parametrize("space", "\xa0\u3000\u200b")
def test_flan_t5_folds_an_odd_space_before_a_space(hub, space):
    assert_exact(hub(FLAN_T5), [f"$1{space} charge", f"a{space}  b"])


@pytest.mark.parametrize("splitter", [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Whitespace()])
def test_an_added_token_of_white_space_counts_where_spaces_are_dropped(tmp_path, splitter):
    path = trained(tmp_path / "t.json", normalizers.BertNormalizer(), splitter, [AddedToken("  ")])
    encoder = encoder_of(path, kinds=[WordCache])
    assert not assert_exact(path, ["a\xa0 b", "中文 字", "a  b", *glued(3000, 1)], encoder).fallbacks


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
    spec = encoder_of(tmp_path / "tokenizer.json").spec
    for block in (texts, [*texts[:50], "ab" * 5000], [""], ["", " "] * 40):
        ids = UnigramSearch.load(spec)._search(pa.array(block, pa.large_string()))
        assert [ids[row].tolist() for row in range(len(ids))] == spec.reference.ids(block)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_blocks_of_empty_or_doubtful_rows_keep_their_rows(hub, name):
    encoder = encoder_of(hub(name))
    for block in ([""], ["", ""], ["\uffff"], ["", "a\x04b 12", "<|endoftext|>", ""], ["中文", "", "\uffff中文字"]):
        assert_exact(hub(name), block, encoder)
    assert len(encoder.encode(pa.array([], pa.large_string()))) == 0


@pytest.mark.parametrize("name", [GPT2, SMOL])
@pytest.mark.parametrize("oddity", ["tokens outside the alphabet", "repeated merges"])
def test_a_bpe_file_that_was_extended_by_hand_stays_exact_and_fast(hub, tmp_path, name, oddity):
    saved = json.loads(Path(hub(name)).read_bytes())
    model = saved["model"]
    if oddity == "repeated merges":
        model["merges"] += model["merges"][:3]
    else:
        model["vocab"] |= {token: number for number, token in enumerate(["\n", " the", "\x04"], len(model["vocab"]))}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert not assert_exact(tmp_path / "tokenizer.json", ["in the things that are", "a\x04b", "b\n\n c"]).fallbacks


@pytest.mark.parametrize("name", [GPT2, LLAMA_3, FLAN_T5])
def test_the_word_cache_is_exact_behind_the_other_engines(hub, name):
    encoder = encoder_of(hub(name), kinds=[WordCache])
    assert not assert_exact(hub(name), glued(8000, 1, added_tokens(hub(name))), encoder).fallbacks


CONVERTED = normalizers.Sequence(
    [normalizers.NFKC(), normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), "▁")]
)
PIPELINES = {
    **{family: (normalizers.NFC(), splits(patterns), [], True) for family, patterns in PATTERNS.items()},
    "matches kept": (None, splits(PATTERNS["Llama 3"], "removed", invert=True), [], True),
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), [], True),
    "converted sentencepiece": (CONVERTED, pre_tokenizers.Metaspace(), [], True),
    "metaspace first": (None, pre_tokenizers.Metaspace(prepend_scheme="first"), [], True),
    "whitespace": (normalizers.NFKD(), pre_tokenizers.Whitespace(), [], True),
    "rstrip": (None, pre_tokenizers.ByteLevel(add_prefix_space=False), [AddedToken("<mask>", rstrip=True)], True),
    "runs of spaces": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False), [AddedToken("  ")], True),
    "token with a comma": (None, pre_tokenizers.BertPreTokenizer(), [AddedToken("a,")], True),
    "token with a space": (None, pre_tokenizers.Whitespace(), [AddedToken("a a")], False),
    "merges across words": (None, pre_tokenizers.Metaspace(split=False), [], False),
    "unknown pattern": (None, splits([r".{1,3}"]), [], False),
    "prepend": (normalizers.Prepend("▁"), pre_tokenizers.Metaspace(), [], False),
    "no pre-tokenizer": (None, None, [], False),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_word_cache_takes_a_pipeline_only_where_that_is_safe(tmp_path, name):
    *components, is_vouched_for = PIPELINES[name]
    path = trained(tmp_path / "tokenizer.json", *components)
    tally = assert_exact(path, glued(5000, 3), encoder_of(path, kinds=[WordCache]))
    assert not tally.fallbacks and (WordCache.name in tally.bytes) == is_vouched_for


@pytest.mark.parametrize("name", [GPT2, LLAMA_3, FLAN_T5, *LAYOUTS])
def test_only_the_doubtful_stretch_of_a_long_row_leaves_the_first_engine(hub, tmp_path, name):
    text = " ".join(["the plain words go on"] * 10_000)
    if name in LAYOUTS:
        words = {"byte_fallback": True, "train_with": pre_tokenizers.Metaspace()}
        path = trained(tmp_path / "t.json", *LAYOUTS[name], [AddedToken("<s>", normalized=False)], **words)
        encoder = encoder_of(path)
        stretches, groups = find_row_cuts(encoder.spec, encoder.word_cuts).split(pa.array([text], pa.large_string()))
        assert len(stretches) > 100 and groups.tolist() == [0, len(stretches)]
        assert reference_ids(encoder.spec, stretches).values.tolist() == encoder.spec.reference.ids([text])[0]
    else:
        tally = assert_exact(hub(name), [f"{text} \u088f\xa0 {text}", "short"])
        assert 0 < tally.bytes.total() - tally.bytes[FIRST_ENGINES[name].name] < 2000


def test_an_8_mb_row_with_an_odd_space_stays_under_1_gb(project, hub):
    project.write("train.txt", ["cost\xa0 of " + "the plain words go on " * 380_000])
    fields = {"text": {"type": "text", "tokenizer": pretrained(hub(T5)), "max_length": 512}}
    project.configure(fields=fields, batching={"max_frames": 512}).snakemake()
    log = next(project.root.glob("results/.prepad/logs/tokens-*")).read_text()
    assert 0 < int(log.split("peak memory was ")[1].split()[0]) < 1000


def test_an_engine_that_fails_the_check_is_passed_over(tmp_path):
    """gigatoken takes `{1,3}+` for a possessive repeat, as tiktoken does. The reference repeats the repeat."""
    pattern = (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s+"
    )
    tally = assert_exact(trained(tmp_path / "tokenizer.json", None, splits([pattern])), ["in 1234567 ways"])
    assert list(tally.bytes) == [REFERENCE]
    assert any("gigatoken, as its ids differ from the reference's on" in note for note in tally.fallbacks)


def test_the_summary_says_why_a_slow_path_was_taken_and_the_log_who_took_the_text(project):
    project.write("train.txt", sentences(12_000))
    unknown = trained(project.root / "unknown.json", None, splits([r"\w+|\W"]))
    settings = {"batching": {"max_frames": 16384}}
    output = project.configure(
        fields={"text": {"type": "text", "tokenizer": pretrained(unknown)}}, **settings
    ).snakemake()
    assert "text: This tokenizer runs on a slower path than gigatoken, as it failed to load" in output
    assert "the reference took 100.00%" in next(project.root.glob("results/.prepad/logs/tokens-*")).read_text()
    known = trained(project.root / "known.json", None, splits(PATTERNS["o200k"]))
    project.build(fields={"text": {"type": "text", "tokenizer": pretrained(known)}}, **settings)
    assert "slow" not in project.summary


def test_a_job_loads_the_reference_only_when_a_row_needs_it(project, hub):
    project.write("train.txt", sentences(12_000))
    project.build(fields={"text": {"type": "text", "tokenizer": pretrained(hub(SMOL)), "eos": True}})
    script = """
import sys, tokenizers
from pathlib import Path
from tests.project import Project
load = tokenizers.Tokenizer.from_file
tokenizers.Tokenizer.from_file = lambda path: print("loaded") or load(path)
print(Project(Path.cwd()).build())"""
    for last_row, loads in (("plain", 0), ("\u088f", 1)):
        project.write("train.txt", [*sentences(12_000), last_row])
        done = subprocess.run([sys.executable, "-c", script], env=project.environment(), capture_output=True, text=True)
        assert "'tokens'" in done.stdout and done.stdout.count("loaded") == loads, done.stderr


def test_gigatoken_starts_afresh_before_its_cache_grows_too_large(hub, monkeypatch):
    monkeypatch.setattr("pipeline.tokenization.engines.bpe._MOST_CACHED_BYTES", 10_000)
    encoder = encoder_of(hub(GPT2))
    encoder.encode(pa.array(["a"], pa.large_string()), Tally())
    first = encoder._loaded[Gigatoken]._tokenizer
    assert only(Gigatoken, assert_exact(hub(GPT2), sentences(8000), encoder))
    assert encoder._loaded[Gigatoken]._tokenizer is not first
