"""The typed config: `model` and `fields` hold every key and default, `parsing` turns YAML into them."""

from pipeline.config.model import Batching, CacheStrategy, Config, Dataset, LazyStrategy, Read

__all__ = ["Batching", "CacheStrategy", "Config", "Dataset", "LazyStrategy", "Read"]
