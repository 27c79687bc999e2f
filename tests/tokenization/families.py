"""Tokenizers of every family, and a comparison of prepad's ids with those of `tokenizers` itself."""

import json
import os
import random
from pathlib import Path

import pyarrow as pa
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from pipeline.tokenization.awkward import glued
from pipeline.tokenization.cuts import PATTERNS
from pipeline.tokenization.encoder import Encoder, Tally
from pipeline.tokenization.examination import examine

SLOW = bool(os.environ.get("PREPAD_SLOW_TESTS"))
LLAMA_3, MODERNBERT = "HuggingFaceTB/SmolLM3-3B", "answerdotai/ModernBERT-base"
FLAN_T5, XLMR = "google/flan-t5-small", "FacebookAI/xlm-roberta-base"
MARKS_SPACES = normalizers.Replace(" ", "▁")
# The normalizer and pre-tokenizer of each way to lay out a SentencePiece BPE.
LAYOUTS = {
    "Llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), MARKS_SPACES]), None),
    "Mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "Gemma": (MARKS_SPACES, None),
    "Gemma 3": (MARKS_SPACES, pre_tokenizers.Split(" ", "merged_with_previous")),
}


def encoder_of(path, **options):
    files = {"tokenizer.json": Path(path)}
    return Encoder(examine(files), files, **options)


def assert_exact(path, texts, encoder=None):
    """Returns the tally of the engines."""
    encoder, reference, tally = encoder or encoder_of(path), Tokenizer.from_file(str(path)), Tally()
    for start in range(0, len(texts), 20_000):  # Later blocks meet what earlier ones left in the caches.
        block = texts[start : start + 20_000]
        ids = encoder.encode(pa.array(block, pa.large_string()), tally)
        expected = (encoding.ids for encoding in reference.encode_batch_fast(block, add_special_tokens=False))
        assert sorted((t for row, t in enumerate(block) if ids[row].tolist() != next(expected)), key=len)[:3] == []
    return tally


def added_tokens(path):
    return [token["content"] for token in json.loads(Path(path).read_bytes())["added_tokens"]]


def sweep(step=1):
    """Code points in a few contexts. Large or empty ranges are sampled, unless the slow tests are on."""
    step, wide = (1, 1) if SLOW else (step, 97 * step)
    sparse = [*range(0x3400, 0xA000, wide), *range(0xAC00, 0xD700, wide), *range(0x20000, 0x110000, wide)]
    dense = [*range(0x3400), *range(0xA000, 0xAC00), *range(0xD700, 0xD800), *range(0xE000, 0x20000)][::step]
    return [f"{c}'s a{c} b {c}  1{c}, c\u0345{c}\u0334" for c in map(chr, [*dense, *sparse])]


def splits(patterns, behavior="isolated", invert=False):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(p), behavior, invert) for p in patterns), byte_level])


def with_pattern(llama_3, family, path):
    """Llama 3's vocabulary under another family's pattern."""
    saved = json.loads(Path(llama_3).read_bytes())
    saved["pre_tokenizer"] = json.loads(splits(PATTERNS[family]).__getstate__())
    if family.startswith("Qwen"):
        saved["normalizer"], saved["model"]["ignore_merges"] = {"type": "NFC"}, False
    path.write_text(json.dumps(saved))
    return path


def trained(path, normalizer, splitter, added=(), *, texts=None, byte_fallback=False, train_with=None, **flags):
    """A small BPE for these components."""
    tokenizer = Tokenizer(models.BPE(unk_token="?!", fuse_unk=True, byte_fallback=byte_fallback, **flags))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (None, train_with) if train_with else (normalizer, splitter)
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=["?!", *(f"<0x{byte:02X}>" for byte in range(256) if byte_fallback)],
        initial_alphabet=["▁"] if byte_fallback else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
        **({"limit_alphabet": 70} if byte_fallback else {}),
    )
    tokenizer.train_from_iterator(texts or glued(1500, seed=2), trainer)
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(path))
    return path


def random_tokenizer(path, seed):
    """Components and added tokens of all kinds, drawn at random."""
    rng = random.Random(seed)
    contents = ["<s>", "<mask>", "[MASK]", "  ", "\n", "\n\n", " the", "a,", "x", "é", "中", "▁▁", "s>", "12", "\xa0"]
    flags = {"lstrip": 0.2, "rstrip": 0.2, "single_word": 0.05, "normalized": 0.4}
    added = [
        AddedToken(content, **{flag: rng.random() < chance for flag, chance in flags.items()})
        for content in rng.sample(contents, rng.randint(0, 4))
    ]
    nfc = rng.choice([None, normalizers.NFC()])
    if seed % 3 == 0:
        gpt_2 = [pre_tokenizers.ByteLevel(add_prefix_space=flag) for flag in (False, True)]
        digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt_2[0]])
        splitter = rng.choice([*gpt_2, digits, *map(splits, PATTERNS.values())])
        return trained(path, nfc, splitter, added, ignore_merges=rng.random() < 0.5)
    if seed % 3 == 1:
        words = rng.choice([None, pre_tokenizers.Metaspace()])
        return trained(path, *rng.choice(list(LAYOUTS.values())), added, byte_fallback=True, train_with=words)
    steps = [
        *(normalizers.NFKC(), normalizers.NFD(), normalizers.Lowercase(), normalizers.StripAccents()),
        *(normalizers.BertNormalizer(), normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), " ")),
    ]
    metaspace = pre_tokenizers.Metaspace(prepend_scheme=rng.choice(["always", "first", "never"]))
    splitters = [
        *(pre_tokenizers.Whitespace(), pre_tokenizers.WhitespaceSplit(), pre_tokenizers.BertPreTokenizer(), metaspace),
        pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), metaspace]),
    ]
    return trained(path, normalizers.Sequence(rng.sample(steps, rng.randint(0, 3))), rng.choice(splitters), added)
