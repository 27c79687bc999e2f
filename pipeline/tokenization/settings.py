"""The kinds of tokenizer, and their settings."""

from typing import Annotated, Literal

from pipeline.config.settings import Positive, Settings, doc


class TokenizerSettings(Settings, frozen=True, kw_only=True, tag_field="kind"):
    blank: Annotated[
        bool | Literal["pad"],
        doc("A CTC or transducer blank: id 4 if fitted, else one past the last id. `pad` makes it the pad id, 0."),
    ] = False


class Fitted(TokenizerSettings, frozen=True, kw_only=True):
    lowercase: Annotated[bool, doc("Lowercase before counting and tokenizing.")] = False
    special_tokens: Annotated[
        list[str], doc("Tokens such as `<2de>` or `<mask>`, kept whole wherever a text spells them.")
    ] = []

    def reserved_tokens(self) -> list[str]:
        """The tokens that open the vocabulary, in id order."""
        own = ["<pad>", "<unk>", "<bos>", "<eos>", *(["<blank>"] if self.blank is True else [])]
        return list(dict.fromkeys([*own, *self.special_tokens]))


class Counted(Fitted, frozen=True, kw_only=True):
    min_count: Annotated[Positive, doc("Rarer tokens become unk.")] = 1
    vocab_size: Annotated[Positive | None, doc("Keep the most frequent, special tokens included.")] = None


class Word(Counted, frozen=True, tag="word"):
    """Split on white space."""


class Char(Counted, frozen=True, tag="char"):
    """One token a code point, spaces included."""


class Jieba(Counted, frozen=True, tag="jieba"):
    """As `word`, after Chinese segmentation."""


class Trained(Fitted, frozen=True, kw_only=True):
    vocab_size: Annotated[Positive, doc("Upper bound, special tokens included.")] = 8000


class Bpe(Trained, frozen=True, tag="bpe"):
    """Byte-level BPE. From `vocab_size` 1,000 on, it holds all 256 bytes and never gives unk."""


class Unigram(Trained, frozen=True, tag="unigram"):
    """SentencePiece's unigram model."""


class WordPiece(Trained, frozen=True, tag="wordpiece"):
    """BERT's WordPiece."""


class Pretrained(TokenizerSettings, frozen=True, kw_only=True, tag="pretrained"):
    """Adds the special tokens that `tokenizers` adds by default."""

    name: Annotated[str, doc("A hub name, a folder, a `tokenizer.json` or a SentencePiece `.model`.")]
    revision: Annotated[str, doc("Branch, tag or commit on the hub.")] = "main"


class Shared(Settings, frozen=True, kw_only=True, tag_field="kind", tag="shared"):
    """Another field's vocabulary, fitted on both fields."""

    field: Annotated[str, doc("The field that defines the tokenizer.")]


Tokenizer = Word | Char | Jieba | Bpe | Unigram | WordPiece | Pretrained | Shared
