"""From counts to a standard `tokenizer.json`.

Special tokens are plain vocabulary entries, not "added tokens", which would be matched inside the corpus. Where a
model could still reach them, the normalizer turns the text `<pad>` into `<\\pad>`. The text `<unk>` stays unk.
The user's own `special_tokens` are taken out of a text before it comes here; see `saving` for the file that does so.
"""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from pipeline.errors import ConfigError, InputError
from pipeline.ragged import to_arrow
from pipeline.tokenization.counting import merged_counts, most_frequent
from pipeline.tokenization.normalizing import normalizers_for
from pipeline.tokenization.settings import Bpe, Char, Counted, Trained, Unigram, WordPiece
from pipeline.tokenization.words import ESCAPE_SPECIALS

TRAINING_BYTES = 32 << 20  # Subword trainers see a sample of at most this much text.
DISTINCT_BYTES = 6 << 20
FULL_ALPHABET_FROM = 1000
Sample = list[tuple[str, int]]


def fit(settings: Counted | Trained, counts: Sequence[Path]) -> bytes:
    specials = settings.reserved_tokens()
    if settings.vocab_size is not None and settings.vocab_size <= len(specials):
        raise ConfigError(f"vocab_size must be more than the {len(specials)} special tokens.")
    if isinstance(settings, Counted):
        return _fit_counted(settings, counts, specials)
    sample = _sample(counts, 0.5 if isinstance(settings, Unigram) else 1)
    if not any(piece.strip() for piece, _ in sample):
        raise InputError("The training split has no text to fit a vocabulary on.")
    train = {Bpe: _train_bpe, Unigram: _train_unigram, WordPiece: _train_wordpiece}[type(settings)]
    tokenizer = train(settings, sample, specials)
    if tokenizer.get_vocab_size() > settings.vocab_size:
        needed = tokenizer.get_vocab_size()
        raise ConfigError(f"vocab_size {settings.vocab_size} cannot hold the corpus's alphabet. Raise it to {needed}.")
    return _renumbered(tokenizer, sample, specials)


def _normalizer(lowercase: bool, *, escape: bool) -> Any:
    chosen = normalizers_for(lowercase=lowercase)
    chosen += [normalizers.Replace(Regex(ESCAPE_SPECIALS), "<\\")] if escape else []
    return normalizers.Sequence(chosen) if chosen else None


def counted_tokenizer(*, characters: bool, lowercase: bool) -> Tokenizer:
    """A `char` or `word` tokenizer with no vocabulary yet."""
    tokenizer = Tokenizer(models.WordLevel({}, unk_token="<unk>"))
    tokenizer.normalizer = _normalizer(lowercase, escape=not characters)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if characters:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _fit_counted(settings: Counted, counts: Sequence[Path], specials: list[str]) -> bytes:
    tokens = most_frequent(counts, settings.vocab_size, settings.min_count)["token"]
    ordinary = tokens.filter(pc.invert(pc.is_in(tokens, pa.array(specials, tokens.type))))
    vocabulary = (specials + ordinary.to_pylist())[: settings.vocab_size]
    tokenizer = counted_tokenizer(characters=isinstance(settings, Char), lowercase=settings.lowercase)
    saved = msgspec.json.decode(tokenizer.to_str())
    saved["model"]["vocab"] = dict(zip(vocabulary, range(len(vocabulary)), strict=True))
    return msgspec.json.encode(saved)


def _thinned(table: pa.Table, share: float) -> pa.Table:
    """Scale the counts down evenly. Rounding is carried along, so rare pieces keep their share."""
    scaled = np.diff(np.floor(np.cumsum(table["count"].to_numpy()) * share), prepend=0).astype(np.int64)
    return table.set_column(1, "count", to_arrow(scaled)).filter(to_arrow(scaled > 0))


def _sample(counts: Sequence[Path], scale: float) -> Sample:
    def tables() -> Iterator[pa.Table]:
        return (t.set_column(0, "token", pc.utf8_slice_codeunits(t["token"], 0, 4096)) for t in merged_counts(counts))

    total = sum(np.dot(pc.binary_length(table["token"]).to_numpy(), table["count"].to_numpy()) for table in tables())
    share = min(1.0, scale * TRAINING_BYTES / max(int(total), 1))
    sample = pa.concat_tables(_thinned(table.sort_by("token"), share) for table in tables())
    # A trainer's memory follows the distinct text, which in a script without spaces is nearly all of it.
    while (pc.sum(pc.binary_length(sample["token"])).as_py() or 0) > scale * DISTINCT_BYTES:
        sample = _thinned(sample, 0.8)
    return list(zip(sample["token"].to_pylist(), sample["count"].to_pylist(), strict=True))


def _pretokenized(tokenizer: Tokenizer, sample: Sample) -> dict[str, int]:
    """The model's own input units, counted."""
    words: dict[str, int] = {}
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    split = tokenizer.pre_tokenizer.pre_tokenize_str
    for piece, count in sample:
        for word, _ in split(normalize(piece)):
            words[word] = words.get(word, 0) + count
    return words


def _run_trainer(model: Any, trainer: Any, words: dict[str, int]) -> dict[str, Any]:
    """The trainers take no counts, so each word is repeated for them."""

    def lines() -> Iterator[str]:
        for word, count in words.items():
            for done in range(0, count, 2000):
                yield f"{word} " * min(count - done, 2000)

    scratch = Tokenizer(model)
    scratch.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    scratch.train_from_iterator(lines(), trainer)
    return dict(msgspec.json.decode(scratch.to_str())["model"])


def _train_bpe(settings: Trained, sample: Sample, specials: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = _normalizer(settings.lowercase, escape=False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if settings.vocab_size >= FULL_ALPHABET_FROM else []
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    model = _run_trainer(models.BPE(), trainer, _pretokenized(tokenizer, sample))
    tokenizer.model = models.BPE(model["vocab"], list(map(tuple, model["merges"])), unk_token="<unk>")
    return tokenizer


def _train_wordpiece(settings: Trained, sample: Sample, specials: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer = _normalizer(settings.lowercase, escape=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    words = _pretokenized(tokenizer, sample)
    # The trainer would number these in hash order, and break ties by those numbers: another vocabulary each run.
    continuations = sorted({f"##{character}" for word in words for character in word[1:]})
    trainer = trainers.WordPieceTrainer(
        vocab_size=settings.vocab_size, special_tokens=[*dict.fromkeys(specials + continuations)], show_progress=False
    )
    tokenizer.model = models.WordPiece(_run_trainer(models.WordPiece(), trainer, words)["vocab"], unk_token="<unk>")
    return tokenizer


def _train_unigram(settings: Trained, sample: Sample, specials: list[str]) -> Tokenizer:
    """With SentencePiece, as the Unigram trainer of `tokenizers` is not deterministic."""
    import sentencepiece

    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = _normalizer(settings.lowercase, escape=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    words = _pretokenized(tokenizer, sample)
    needed = len(set("".join(words))) + len(specials)
    lines = (f"{word[at : at + 256]}\t{count}" for word, count in words.items() for at in range(0, len(word), 256))
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        input_format="tsv",
        model_writer=proto,
        vocab_size=max(settings.vocab_size, needed) - len(specials) + 1,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        bos_id=-1,
        eos_id=-1,
        seed_sentencepiece_size=max(100_000, 10 * settings.vocab_size),
        num_threads=1,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    pieces = [(trained.id_to_piece(number), trained.get_score(number)) for number in range(1, len(trained))]
    pieces = [(token, score) for token, score in pieces if token not in specials]
    tokenizer.model = models.Unigram([(token, 0.0) for token in specials] + pieces, unk_id=1, byte_fallback=False)
    return tokenizer


def _renumbered(tokenizer: Tokenizer, sample: Sample, specials: list[str]) -> bytes:
    """Order the ids by falling count in the sample, ties by spelling."""
    counts = np.zeros(tokenizer.get_vocab_size(), np.int64)
    for start in range(0, len(sample), 1024):
        pieces, repeats = zip(*sample[start : start + 1024], strict=True)
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(pieces)]
        np.add.at(counts, [token for row in ids for token in row], np.repeat(repeats, list(map(len, ids))))
    old_ids = tokenizer.get_vocab()
    order = specials + sorted(old_ids.keys() - specials, key=lambda token: (-counts[old_ids[token]], token))
    saved = msgspec.json.decode(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    if isinstance(vocabulary, list):
        saved["model"]["vocab"] = [vocabulary[old_ids[token]] for token in order]
    else:
        saved["model"]["vocab"] = {token: number for number, token in enumerate(order)}
    return msgspec.json.encode(saved)
