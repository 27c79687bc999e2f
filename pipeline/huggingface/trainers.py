"""`Trainer` and its subclasses, fed from shards.

They count steps as usual, but their DataLoader yields only the numbers of the batches. Which batch that is follows
from the step, so a resumed run needs no state of ours to go on exactly.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader
from transformers import EvalPrediction, Seq2SeqTrainer, Trainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize, get_last_checkpoint

from pipeline.errors import ConfigError, DatasetError
from pipeline.huggingface.evaluation import Evaluation, label_count, with_values_only, without_filler_rows
from pipeline.huggingface.preferences import preference_inputs
from pipeline.huggingface.steps import adding_only_used_rows, shares_of, steps_to_pool
from pipeline.loading.batch import Batch
from pipeline.loading.dataset import ShardDataset

_ORDER = "prepad_order.json"  # in a checkpoint
_Base: Any = Any if TYPE_CHECKING else object


def _holds_shards(dataset: Any) -> bool:
    return any(
        isinstance(each, ShardDataset) for each in (dataset.values() if isinstance(dataset, dict) else [dataset])
    )


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


class ShardTrainerMixin(_Base):
    """Lets a subclass of `Trainer` take `ShardDataset`s: `class MyTrainer(ShardTrainerMixin, SFTTrainer)`."""

    def __init__(
        self,
        *arguments: Any,
        input_field: str | None = None,
        labels_field: str | None = None,
        mix_lengths: bool = True,
        **options: Any,
    ) -> None:
        """The two fields are needed only where `batch.arguments_for` cannot tell them.

        Without `mix_lengths`, steps are made of whole batches even if those are few.
        """
        self._fields: dict[str, Any] = {"input_field": input_field, "labels_field": labels_field}
        self._training: ShardDataset | None = None
        self._mix_lengths = mix_lengths
        self._passes: dict[int, list[tuple[dict[str, Any], torch.Tensor]]] = {}  # inputs and their loss's divisor
        given = inspect.signature(super().__init__).bind(*arguments, **options)
        shards = {name: value for name, value in given.arguments.items() if _holds_shards(value)}
        if any(kind.__module__.startswith("trl.") for kind in type(self).__mro__):
            from datasets import Dataset  # TRL takes nothing else, and would tokenize it.

            if shards and getattr(given.arguments.get("args"), "precompute_ref_log_probs", False):
                raise ConfigError("Shards have no place for precomputed log-probabilities.\nLeave that option off.")
            given.arguments |= dict.fromkeys(shards, Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]}))
            with _replaced(self, _prepare_dataset=lambda dataset, *_, **__: dataset):
                super().__init__(*given.args, **given.kwargs)
            for name, dataset in shards.items():
                setattr(self, name, dataset)
        else:
            super().__init__(*arguments, **options)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        return dataset if _holds_shards(dataset) else super()._prepare_dataset(dataset, *arguments, **options)

    @property
    def _takes_pairs(self) -> bool:
        return any(kind.__name__ == "DPOTrainer" for kind in type(self).__mro__)

    def model_inputs(self, batch: Batch, *, keep_packed: bool = True) -> dict[str, Any]:
        """What the model and `compute_loss` get. Override it to pass further keys of the batch."""
        if self._takes_pairs:
            return preference_inputs(batch)
        return batch.arguments_for(self.model, keep_packed=keep_packed, **self._fields)

    def _for_this_rank(self, dataset: ShardDataset, **changes: Any) -> ShardDataset:
        world_size = self.get_total_train_batch_size(self.args) // self._train_batch_size
        world_size //= self.args.gradient_accumulation_steps  # the data-parallel one
        rank = self.args.process_index * world_size // self.args.world_size
        return dataset.for_trainer(rank, world_size, self.args.device, **changes)

    # Training

    def _training_shards(self) -> ShardDataset:
        args, dataset = self.args, self.train_dataset
        seed = dataset.settings()["seed"] or (args.seed if args.data_seed is None else args.data_seed)
        shards = self._for_this_rank(dataset, seed=seed, accumulate=args.gradient_accumulation_steps)
        # DeepSpeed counts the backward passes of a step itself.
        pooled = steps_to_pool(shards) if self._mix_lengths and not args.deepspeed else 1
        return self._for_this_rank(shards, accumulate=shards.accumulate * pooled) if pooled > 1 else shards

    def get_train_dataloader(self) -> Any:
        self._training = self._training_shards() if isinstance(self.train_dataset, ShardDataset) else None
        if self._training is None:
            return super().get_train_dataloader()
        return DataLoader(range(self._training.batches_a_rank), generator=torch.Generator())  # type: ignore[arg-type]

    def num_examples(self, dataloader: Any) -> int:
        shards = dataloader.shards if isinstance(dataloader, Evaluation) else None
        shards = self._training if isinstance(getattr(dataloader, "dataset", None), range) else shards
        return super().num_examples(dataloader) if shards is None else shards.manifest.splits[shards.split].examples

    @property
    def _divides_its_own_loss(self) -> bool:
        if self._takes_pairs:  # Its loss is a mean over pairs, whatever count it is given.
            return False
        return bool(self.compute_loss_func or getattr(self, "loss_is_scaled_for_ga", False))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        if (shards := self._training) is None:
            return tuple(super().get_batch_samples(epoch_iterator, num_batches, device))
        accumulate, indices = self.args.gradient_accumulation_steps, list(map(int, islice(epoch_iterator, num_batches)))
        epoch, step = divmod(self.state.global_step, -(-shards.batches_a_rank // accumulate))
        if shards.accumulate > accumulate:
            batches = list(shares_of(shards, accumulate, epoch, step))
        else:
            batches = [shards.batch_at(epoch, index, blank_filler=self._divides_its_own_loss) for index in indices]
        passes, counts = [], []
        for batch in batches:
            inputs = self.model_inputs(batch)
            if "labels" in inputs and inputs["labels"].is_floating_point() and not batch.is_filler:
                inputs = without_filler_rows(inputs, batch.example_weights > 0)  # Such a loss knows no -100.
            counts.append(label_count(inputs, batch, getattr(self.model, "config", None)))
            passes.append(with_values_only(inputs))
        total = self.accelerator.reduce(torch.stack(counts).sum(), "sum").clamp(min=1)
        # Each batch's mean loss counts by its share of the step's labels. DDP then divides by the number of ranks.
        weighted = list(zip(passes, (total / (count * self.args.world_size) for count in counts), strict=True))
        groups = [weighted[at :: len(indices)] for at in range(len(indices))]
        samples = [self._for_counting([inputs for inputs, _ in group]) for group in groups]
        self._passes = dict(zip(map(id, samples), groups, strict=True))
        return samples, total if self._divides_its_own_loss else None

    def _for_counting(self, passes: list[dict[str, Any]]) -> dict[str, Any]:
        """The loop counts the tokens of what it takes for one batch."""
        if len(passes) == 1:
            return passes[0]
        keys = {self.model.main_input_name, "attention_mask"}.intersection(*passes)
        return {key: torch.cat([inputs[key].flatten() for inputs in passes]) for key in keys}

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if (passes := self._passes.pop(id(inputs), None)) is None:
            return super().training_step(model, inputs, *arguments, **options)
        total = torch.zeros((), device=self.args.device)
        for number, (own, divisor) in enumerate(passes):
            with adding_only_used_rows(model) if number else nullcontext():
                if self._divides_its_own_loss:
                    total += super().training_step(model, own, *arguments, **options)
                    continue
                with _replaced(self, current_gradient_accumulation_steps=divisor):
                    loss = super().training_step(model, own, *arguments, **options)
            total += loss.masked_fill(divisor.isinf(), 0)  # The mean over no labels is NaN.
        return total

    def _order(self) -> dict[str, Any]:
        shards = self._training_shards() if self._training is None else self._training
        accumulate = self.args.gradient_accumulation_steps
        steps = {"gradient_accumulation_steps": accumulate, "mix_lengths": shards.accumulate > accumulate}
        return shards.settings() | {"processes": shards.world_size} | steps

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self._training is not None and self.args.should_save and folder.is_dir():
            (folder / _ORDER).write_text(json.dumps(self._order()))

    def train(self, resume_from_checkpoint: str | bool | None = None, *arguments: Any, **options: Any) -> Any:
        checkpoint, self._training = resume_from_checkpoint, None
        if checkpoint is True and Path(self.args.output_dir).is_dir():
            checkpoint = get_last_checkpoint(self.args.output_dir)
        path = Path(str(checkpoint), _ORDER)
        if isinstance(self.train_dataset, ShardDataset) and path.exists() and not self.args.ignore_data_skip:
            saved, own = json.loads(path.read_text()), self._order()
            if changed := [key for key in saved if saved[key] != own.get(key)]:
                raise DatasetError(
                    f"{checkpoint} was saved with another {', '.join(changed)}, so rows would be repeated or skipped.\n"
                    "Use the same, or set ignore_data_skip=True to start an epoch afresh."
                )
        return super().train(resume_from_checkpoint, *arguments, **options)

    # Evaluation

    def _evaluation(self, dataset: ShardDataset) -> Evaluation:
        shards = self._for_this_rank(dataset, shuffle=False, regroup=False, accumulate=1)
        is_counted = self.args.process_index % (self.args.world_size // shards.world_size) == 0
        return Evaluation(shards, self.model_inputs, getattr(self.model, "config", None), is_counted=is_counted)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return self._evaluation(dataset) if _holds_shards(dataset) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return (
            self._evaluation(test_dataset) if _holds_shards(test_dataset) else super().get_test_dataloader(test_dataset)
        )

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(*arguments)
        args, predict, wants_inputs = self.args, self.prediction_step, "inputs" in self.args.include_for_metrics
        dataloader.wants_outputs = not (
            args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        )

        def recorded(model: Any, inputs: dict[str, Any], *rest: Any, **options: Any) -> tuple[None, None, None]:
            """The usual loop is given nothing to gather, as it needs batches of one size."""
            ids = inputs[self.model.main_input_name] if wants_inputs else None
            loss, logits, labels = predict(model, inputs, *rest, **options)
            if (labelled := with_values_only(inputs)) is not inputs:
                loss = predict(model, labelled, prediction_loss_only=True)[0]
            if logits is not None and self.preprocess_logits_for_metrics:
                logits = self.preprocess_logits_for_metrics(logits, labels)
            dataloader.record(loss, (logits, labels, ids))
            return None, None, None

        def own_count(*_: Any) -> torch.Tensor | None:
            """With this, the loss of a batch is its own mean."""
            return dataloader.count if self.compute_loss_func else None

        with (
            _replaced(self, prediction_step=recorded, _get_num_items_in_batch=own_count),
            _replaced(args, include_for_metrics=[], average_tokens_across_devices=False),
        ):
            output = super().evaluation_loop(*arguments)
        (loss, (predictions, labels, ids)), metrics = dataloader.results(), {}
        if self.compute_metrics and predictions is not None and labels is not None:
            last = {"compute_result": True} if args.batch_eval_metrics else {}
            metrics = denumpify_detensorize(self.compute_metrics(EvalPrediction(predictions, labels, ids), **last))
        metrics |= {} if loss is None else {"loss": loss}
        named = {f"{metric_key_prefix}_{key.removeprefix(f'{metric_key_prefix}_')}": v for key, v in metrics.items()}
        return EvalLoopOutput(predictions, labels, output.metrics | named, self.num_examples(dataloader))


class ShardTrainer(ShardTrainerMixin, Trainer):
    """A `Trainer` whose datasets are `ShardDataset`s."""


class ShardSeq2SeqTrainer(ShardTrainerMixin, Seq2SeqTrainer):
    """A `Seq2SeqTrainer` whose datasets are `ShardDataset`s. It can generate as it evaluates."""
