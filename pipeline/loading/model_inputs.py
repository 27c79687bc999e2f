"""From a batch to the keyword arguments of a model."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from pipeline.errors import ConfigError, listed
from pipeline.masks import additive_mask, block_causal_mask

_CALL_METHODS = ("forward", "__call__", "_call_impl", "_wrapped_call_impl")
_Kind = inspect.Parameter


class Naming(NamedTuple):
    """How a loader serves its keys."""

    rename: Mapping[str, str] = {}
    target: str | None = None  # the field that `labels` come from
    packed: bool = False
    time_major: bool = False


class Tensors(Protocol):
    """What this module needs of a `Batch`."""

    naming: Naming

    def __getitem__(self, key: str) -> Tensor: ...

    def __iter__(self) -> Iterator[str]: ...


def innermost(function: Any) -> tuple[Callable[..., Any], nn.Module | None]:
    """The function that really takes the arguments, behind DDP, FSDP and `torch.compile`, and its module."""
    if not isinstance(function, nn.Module):
        called = inspect.unwrap(function, stop=inspect.ismethod)
        if inspect.ismethod(called) and called.__name__ in _CALL_METHODS:
            called = called.__self__
        if not isinstance(called, nn.Module):
            return function, None
        function = called
    if isinstance(function, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return innermost(function.module)
    for wrapped in ("_orig_mod", "_fsdp_wrapped_module"):
        if wrapped in function._modules:
            return innermost(function._modules[wrapped])
    return function.forward, function


def arguments_for(batch: Tensors, function: Callable[..., Any], unused: str) -> dict[str, Any]:
    if unused not in ("ignore", "warn", "error"):
        raise ConfigError(f"unused must be 'ignore', 'warn' or 'error', not {unused!r}.")
    target, module = innermost(function)
    if batch.naming.packed and hasattr(getattr(module, "config", None), "_attn_implementation"):
        return causal_lm_inputs(batch, module)  # With a plain mask, packed examples would attend to each other.
    parameters = inspect.signature(target).parameters.values()
    named = {each.name for each in parameters if each.kind in (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)}
    required = [
        each.name
        for each in parameters
        if each.default is _Kind.empty and each.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
    ]
    name = getattr(target, "__qualname__", repr(target))
    if missing := [key for key in required if key not in batch or key not in named]:
        raise ConfigError(
            f"{name} needs {listed(missing)}, but the batch offers {listed(batch)}, by keyword.\n"
            "Rename its parameters, or the keys with the config's `rename`."
        )
    takes_all = any(each.kind is _Kind.VAR_KEYWORD for each in parameters)
    chosen = {key: batch[key] for key in batch if takes_all or key in named}
    if unused != "ignore" and (left := [key for key in batch if key not in chosen]):
        if unused == "error":
            raise ConfigError(f"{name} does not take {listed(left)}.")
        warnings.warn(f"{name} does not take {listed(left)}.", stacklevel=3)
    return chosen


def _tensor(batch: Tensors, key: str) -> Tensor:
    return batch[batch.naming.rename.get(key, key)]


def varlen_arguments(batch: Tensors) -> dict[str, Any]:
    """For `flash_attn_varlen_func` and its kin, on the tokens where the batch's mask is True."""
    if not batch.naming.packed:
        raise ConfigError("varlen_arguments needs a dataset that was built with batching.pack.")
    # The row's width bounds a segment's length, and asking the device for the real maximum would stall it.
    bounds, width = (
        _tensor(batch, "cu_seqlens"),
        _tensor(batch, "position_ids").shape[0 if batch.naming.time_major else 1],
    )
    return {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": width, "max_seqlen_k": width}


def causal_lm_inputs(batch: Tensors, model: Any) -> dict[str, Any]:
    """Keyword arguments for a Hugging Face causal language model, from a packed or a padded batch."""
    field, model = batch.naming.target, innermost(model)[1]
    if field is None or batch.naming.time_major or model is None:
        raise ConfigError(
            "causal_lm_inputs needs a model, and a batch-major batch of chat, packed or labels: causal text."
        )
    mask = _tensor(batch, f"{field}_mask")
    inputs = {"input_ids": _tensor(batch, f"{field}_ids"), "labels": _tensor(batch, "labels")}
    if not batch.naming.packed:
        return inputs | {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}
    inputs["position_ids"] = positions = _tensor(batch, "position_ids")
    if "flash" in str(model.config._attn_implementation):
        varlen = varlen_arguments(batch)
        bounds, width = varlen["cu_seqlens_q"], varlen["max_seqlen_q"]
        lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": width, "max_length_k": width}
        return {key: tensor[mask][None] for key, tensor in inputs.items()} | lengths | {"use_cache": False}
    window = getattr(model.config, "sliding_window", None)
    if window and window < positions.shape[1]:
        # A given mask would replace the model's own window. It reads the borders off the positions instead.
        return inputs | {"use_cache": False}
    allowed = block_causal_mask(_tensor(batch, "segment_ids"))[:, None]
    return inputs | {"attention_mask": additive_mask(allowed, model.dtype), "use_cache": False}
