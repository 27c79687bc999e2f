"""prepad: tokenize, bucket and pad sequence data once.

Names are imported on first use, so that a build job or a command pays only for what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline import masks, transforms
    from pipeline.batching.planner import plan_batches
    from pipeline.cli.building import snakefile
    from pipeline.config import CacheStrategy, LazyStrategy
    from pipeline.errors import PrepadError
    from pipeline.graph.in_process import build
    from pipeline.loading.batch import Batch
    from pipeline.loading.dataset import ShardDataset
    from pipeline.loading.in_memory import pad_batch
    from pipeline.loading.loader import ShardLoader
    from pipeline.loading.mixing import MixedLoader
    from pipeline.loading.model_inputs import causal_lm_inputs
    from pipeline.loading.packed import varlen_arguments

__all__ = [
    "Batch",
    "CacheStrategy",
    "LazyStrategy",
    "MixedLoader",
    "PrepadError",
    "ShardDataset",
    "ShardLoader",
    "build",
    "causal_lm_inputs",
    "masks",
    "pad_batch",
    "plan_batches",
    "snakefile",
    "transforms",
    "varlen_arguments",
]

_HOMES = {
    "Batch": "loading.batch",
    "CacheStrategy": "config",
    "LazyStrategy": "config",
    "MixedLoader": "loading.mixing",
    "PrepadError": "errors",
    "ShardDataset": "loading.dataset",
    "ShardLoader": "loading.loader",
    "build": "graph.in_process",
    "causal_lm_inputs": "loading.model_inputs",
    "pad_batch": "loading.in_memory",
    "plan_batches": "batching.planner",
    "snakefile": "cli.building",
    "varlen_arguments": "loading.packed",
}


def __getattr__(name: str) -> Any:
    if name in ("huggingface", "masks", "transforms"):
        return import_module(f"pipeline.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_HOMES[name]}"), name)
