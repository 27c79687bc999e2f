"""The arguments that a Hugging Face model's own processor would have given it. This never imports transformers."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import ConfigError, listed
from pipeline.loading.naming import Tensors
from pipeline.loading.packed import READ_PADDING, can_stay_packed, packed_inputs, unpacked
from pipeline.loading.speech_models import speech_inputs
from pipeline.masks import data_mask
from pipeline.storage.layout import IGNORED, ArraySpec

_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForMultipleChoice")
_TYPES_WITHOUT_A_SETTING = ("xlnet", "funnel")


def is_hub_model(module: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


class HubInputs:
    """One batch for one model. `model` is None for a plain function that names its parameters as such models do."""

    def __init__(self, batch: Tensors, model: Any, parameters: Mapping[str, inspect.Parameter]) -> None:
        self._batch, self._model, self._parameters = batch, model, parameters
        self._naming, self._layout, self._config = batch.naming, batch.naming.layout, getattr(model, "config", None)
        self._name = type(model).__name__ if model is not None else "This model"
        self._sequences = {spec.field: spec for spec in self._layout.sequences}
        self._targets = {targets.field: targets for targets in self._layout.all_targets}
        names = " ".join(kind.__name__ for kind in type(model).__mro__)
        self._classifies = next((kind for kind in _CLASSIFIERS if kind in names), None)
        self._has_decoder = bool(getattr(self._config, "is_encoder_decoder", False)) and "ForCausalLM" not in names
        self._generates = model is not None and model.can_generate() and "ForMaskedLM" not in names
        self._is_causal = self._generates and not self._has_decoder
        self.used: set[str] = set()  # the fields that have gone in
        if self._naming.time_major:
            raise ConfigError(f"{self._name} takes the batch dimension first.\nLeave time_major off.")

    def _tensor(self, key: str | None) -> Tensor:
        return self._batch[self._naming.served(str(key))]

    def _only(self, candidates: list[str], what: str, setting: str) -> str:
        if len(candidates) != 1:
            raise ConfigError(
                f"Which field is {what} of {self._name}? The candidates are {listed(candidates)}.\n"
                f"Say so, as in batch.arguments_for(model, {setting}_field='name')."
            )
        return candidates[0]

    def _input(self, chosen: str | None, labels: str | None) -> ArraySpec:
        main = getattr(self._model, "main_input_name", "input_ids")
        renamed = [name for name, spec in self._sequences.items() if self._naming.served(spec.key) == main]
        if chosen is None:
            forced = [name for name, targets in self._targets.items() if targets.kind == "teacher_forcing"]
            if self._is_causal and forced and not renamed:
                raise ConfigError(f"{self._name} is causal, but {forced[0]} has labels: teacher_forcing.\nUse causal.")
            others = [name for name in self._sequences if name not in (*forced, labels)] or list(self._sequences)
            causal = [name for name in self._targets if self._is_causal]
            sounds = [name for name, spec in self._sequences.items() if spec.tail and main != "input_ids"]
            chosen = self._only(
                renamed or sounds or list(filter(None, [self._naming.masked])) or causal or others, "the input", "input"
            )
        if chosen not in self._sequences:
            raise ConfigError(f"{chosen!r} is not a sequence field of this batch, which has {listed(self._sequences)}.")
        return self._sequences[chosen]

    def _labels(self, source: ArraySpec, chosen: str | None) -> Tensor | None:
        own = {spec.field: spec for spec in self._layout.arrays if spec.key == spec.field}  # classes, numbers and tags
        if self._classifies:
            wanted_axes = (source.field,) if self._classifies == "ForTokenClassification" else ()
            candidates = [name for name, spec in own.items() if spec.axes == wanted_axes]
            if own and not candidates and chosen is None:
                raise ConfigError(f"None of {listed(own)} has the shape of the labels of {self._name}.")
        elif self._has_decoder or source.tail:
            candidates = [name for name in self._sequences if name != source.field]
            candidates = [name for name in candidates if name in self._targets] or candidates
        elif source.field in (*self._targets, self._naming.masked):
            candidates = [source.field]
        else:
            is_language_model = self._generates or "LM" in self._name
            candidates = [] if is_language_model else list(own)
        named = [name for name in own if self._naming.served(name) == "labels" and name in candidates]
        if not (chosen or candidates) or "labels" not in self._parameters:
            return None
        chosen = chosen or self._only(named or candidates, "the labels", "labels")
        self.used.add(chosen)
        if chosen in own:
            return self._tensor(chosen)
        if chosen == source.field == self._naming.masked:
            return self._tensor("labels")
        if chosen == source.field and chosen in self._targets:
            return self._tensor(f"{self._targets[chosen].prefix}labels")
        if chosen not in self._sequences:
            raise ConfigError(f"{chosen!r} is not a field of this batch, which has {listed([*self._sequences, *own])}.")
        # The whole target. The model knows what its decoder starts from.
        target = self._sequences[chosen]
        labels, _ = _aligned(self._tensor(target.key), self._tensor(target.mask), IGNORED, left=False)
        if (
            getattr(self._config, "model_type", "") == "whisper"
            and labels[0, 0] == self._model.config.decoder_start_token_id
        ):
            labels = labels[:, 1:].contiguous()  # Its tokenizer writes that start, and the model would add another.
        return labels.masked_fill(self._tensor("row")[:, None] < 0, IGNORED)

    def arguments(
        self, input: str | None, labels: str | None, *, to_generate: bool, keep_packed: bool
    ) -> dict[str, Any]:
        source, model = self._input(input, labels), self._model
        main, mask = getattr(model, "main_input_name", "input_ids"), self._tensor(source.mask)
        inputs: dict[str, Any] = {main: self._tensor(source.key)}
        self.used.add(source.field)
        if not to_generate and (found := self._labels(source, labels)) is not None:
            inputs["labels"] = found
        if model is not None and (speech := speech_inputs(source, inputs[main], self._tensor(source.lengths), model)):
            return inputs | speech
        if (main != "input_ids" or source.tail) and self._naming.served(source.key) != main:
            problem = f"{self._name} takes {main}, which prepad cannot tell how to make from {source.field}."
            raise ConfigError(f"{problem}\nRename a key to it.")
        if self._classifies == "ForMultipleChoice" and len(source.axes) == 2:
            counts = self._tensor(f"{source.field}_counts")
            if ((counts > 0) & (counts < mask.shape[1])).any():
                problem = f"These rows differ in their number of choices, and {self._name} would score the padding."
                raise ConfigError(
                    f"{problem}\nKeep rows of one number in a transform, or pass the keys and mask its logits."
                )
        if "start_positions" in self._parameters:
            inputs |= self._answer(mask.shape[1])
        if source.left and self._classifies == "ForSequenceClassification" and self._reads_first_token:
            raise ConfigError(f"{self._name} reads a row's first token, which is padding here.\nSet pad_side: right.")
        if self._layout.packed:
            is_per_token = not self._classifies and not to_generate and model is not None
            if keep_packed and is_per_token and can_stay_packed(model, causal=self._is_causal):
                return packed_inputs(self._batch, inputs, mask, model, causal=self._is_causal)
            if getattr(self._config, "model_type", "") in READ_PADDING:
                problem = f"{self._name} cannot keep packed examples apart, and its outputs change with padding."
                raise ConfigError(f"{problem}\nBuild its dataset with batch_size: 1, and without batching.pack.")
            inputs, mask = unpacked(self._batch, inputs, mask, int(source.pad))
        if to_generate and self._is_causal:
            inputs[main], mask = _aligned(inputs[main], mask, int(source.pad), left=True)
        if "attention_mask" in self._parameters or to_generate:
            inputs["attention_mask"] = mask.long()
        elif not self._is_causal or source.left:  # In a causal model, padding on the right comes too late to matter.
            raise ConfigError(f"{self._name} takes no attention_mask, so it would read the padding as data.")
        if self._takes_types and any(spec.key == f"{source.field}_type_ids" for spec in self._layout.arrays):
            inputs["token_type_ids"] = self._tensor(f"{source.field}_type_ids")
        if to_generate:
            return inputs
        if source.left and self._counts_positions_from_0:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        if (
            self._has_decoder
            and self._generates
            and "labels" in inputs
            and hasattr(model, "prepare_decoder_input_ids_from_labels")
        ):
            inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(inputs["labels"])
        if self._is_causal and "labels" in inputs and "use_cache" in self._parameters:
            inputs["use_cache"] = False
        # Further fields that are named for a parameter, such as `start_positions`.
        for spec in self._layout.arrays:
            if (
                spec.key == spec.field
                and (key := self._naming.served(spec.key)) in self._parameters
                and key != "labels"
            ):
                inputs[key] = self._batch[key]
                self.used.add(spec.field)
        return inputs

    def _answer(self, width: int) -> dict[str, Tensor]:
        """Such a model ignores a position past the end, and would take -100 for 0."""
        fields = [spec.field for spec in self._layout.arrays if spec.key == f"{spec.field}_passage_start"][:1]
        self.used.update(fields)
        ends = {f"{key}_positions": self._tensor(f"{field}_{key}") for field in fields for key in ("start", "end")}
        return {name: positions.masked_fill(positions < 0, width) for name, positions in ends.items()}

    @property
    def _takes_types(self) -> bool:
        """GPT-2 has the parameter too, but would add the types as tokens."""
        usual = self._config is None or self._config.model_type in _TYPES_WITHOUT_A_SETTING
        return "token_type_ids" in self._parameters and getattr(self._config, "type_vocab_size", 2 * usual) > 1

    @property
    def _reads_first_token(self) -> bool:
        """Encoders do. Decoders, which can keep a cache, and XLNet read the last."""
        return not {"use_cache", "use_mems"} & self._parameters.keys()

    @property
    def _counts_positions_from_0(self) -> bool:
        """RoBERTa and its kin count from the pad id, and skip the padding by themselves."""
        embeddings = getattr(getattr(self._model, "base_model", None), "embeddings", None)
        skips_padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None) is not None
        return "position_ids" in self._parameters and not skips_padding


def _aligned(ids: Tensor, mask: Tensor, filler: int, *, left: bool) -> tuple[Tensor, Tensor]:
    """The same rows with their padding on this side, and the mask of those."""
    own = data_mask(mask.sum(1), mask.shape[1], left=left)
    order = mask.argsort(dim=1, stable=True, descending=not left)
    return torch.where(own, ids.gather(1, order), filler), own
