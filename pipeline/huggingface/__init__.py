"""Hugging Face trainers that take a `ShardDataset`. This needs prepad's `huggingface` extra."""

from pipeline.errors import import_extra

import_extra("transformers", "huggingface")

from pipeline.huggingface.trainers import ShardSeq2SeqTrainer, ShardTrainer, ShardTrainerMixin  # noqa: E402

__all__ = ["ShardSeq2SeqTrainer", "ShardTrainer", "ShardTrainerMixin"]
