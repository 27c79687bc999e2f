"""The typed config. The settings of a field or a tokenizer stand with its code, in `fields` and `tokenization`."""

from pipeline.config.model import Batching, CacheStrategy, Config, Dataset, LazyStrategy, Read

__all__ = ["Batching", "CacheStrategy", "Config", "Dataset", "LazyStrategy", "Read"]
