"""From a batch to the keyword arguments of a model."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from torch import nn

from pipeline.errors import ConfigError, listed
from pipeline.loading.hub_models import HubInputs, is_hub_model
from pipeline.loading.naming import Tensors

_CALL_METHODS = ("forward", "__call__", "_call_impl", "_wrapped_call_impl", "generate")
_Kind = inspect.Parameter
_signature = lru_cache(64)(inspect.signature)


def _wrappers_and_module(function: Any) -> list[nn.Module]:
    """From the outside in: DDP, FSDP, `torch.compile` and PEFT, and last the module that takes the arguments."""
    if not isinstance(function, nn.Module):
        called = inspect.unwrap(function, stop=inspect.ismethod)
        if inspect.ismethod(called) and called.__name__ in _CALL_METHODS:
            called = called.__self__
        return _wrappers_and_module(called) if isinstance(called, nn.Module) else []
    inner = next(filter(None, map(function._modules.get, ("_orig_mod", "_fsdp_wrapped_module"))), None)
    if isinstance(function, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = function.module
    elif hasattr(type(function), "get_base_model"):
        inner = function.get_base_model()  # type: ignore[operator]
    return [function, *([] if inner is None else _wrappers_and_module(inner))]


def arguments_for(
    batch: Tensors,
    function: Callable[..., Any],
    *,
    unused: str = "ignore",
    input_field: str | None = None,
    labels_field: str | None = None,
    keep_packed: bool = True,
    further: Sequence[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    if unused not in ("ignore", "warn", "error"):
        raise ConfigError(f"unused must be 'ignore', 'warn' or 'error', not {unused!r}.")
    modules, to_generate = _wrappers_and_module(function), getattr(function, "__name__", "") == "generate"
    model = modules[-1] if modules and is_hub_model(modules[-1]) else None
    target = modules[-1].forward if modules and not to_generate else function
    # Trainers replace a model's `forward` by wrappers that take anything.
    parameters = (_signature(type(model).forward) if model is not None else inspect.signature(target)).parameters
    name = getattr(target, "__qualname__", repr(target))
    if model is not None or ("input_ids" in parameters and "input_ids" not in batch and batch.naming.layout.arrays):
        # Prompt tuning puts tokens of its own before each row.
        adds_tokens = any(
            getattr(getattr(each, "active_peft_config", None), "is_prompt_learning", False) for each in modules
        )
        inputs = HubInputs(batch, model, parameters)
        chosen = inputs.arguments(
            input_field, labels_field, to_generate=to_generate, keep_packed=keep_packed and not adds_tokens
        )
        chosen = _joined(chosen, *further)
        left = list(
            dict.fromkeys(s.field for s in batch.naming.layout.arrays if s.field and s.field not in inputs.used)
        )
    else:
        offered = _joined({key: batch[key] for key in batch}, *further)
        chosen = _by_name(batch, offered, name, list(parameters.values()))
        left = [key for key in offered if key not in chosen]
    if left and unused == "error":
        raise ConfigError(f"{name} does not take {listed(left)}.")
    if left and unused == "warn":
        warnings.warn(f"{name} does not take {listed(left)}.", stacklevel=3)
    return chosen


def _joined(*groups: Mapping[str, Any]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for group in groups:
        if not isinstance(group, Mapping):
            raise ConfigError(f"Further values need names, and a {type(group).__name__} has none. Give it by keyword.")
        if twice := [key for key in group if key in joined]:
            raise ConfigError(f"{listed(twice)} is given twice.\nRename one, or remove it with batch.pop.")
        joined |= group
    return joined


def _by_name(batch: Tensors, offered: dict[str, Any], name: str, parameters: list[inspect.Parameter]) -> dict[str, Any]:
    named = {each.name for each in parameters if each.kind in (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)}
    catch_alls = _Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD
    required = [each.name for each in parameters if each.default is _Kind.empty and each.kind not in catch_alls]
    takes_all = any(each.kind is _Kind.VAR_KEYWORD for each in parameters)
    chosen = {key: value for key, value in offered.items() if takes_all or key in named}
    # With the ids under Hugging Face's name, their mask and types must not stay behind under another.
    for spec in batch.naming.layout.sequences:
        if batch.naming.served(spec.key) == "input_ids":
            for parameter, key in (("attention_mask", str(spec.mask)), ("token_type_ids", f"{spec.field}_type_ids")):
                if parameter in named and parameter not in chosen and batch.naming.served(key) in batch:
                    chosen[parameter] = batch[batch.naming.served(key)]
    if missing := [key for key in required if key not in chosen or key not in named]:
        raise ConfigError(
            f"{name} needs {listed(missing)}, but the batch offers {listed(offered)}, by keyword.\n"
            "Rename its parameters, or the keys with the config's `rename`."
        )
    return chosen


def causal_lm_inputs(batch: Tensors, model: Any) -> dict[str, Any]:
    """`batch.arguments_for(model)`, which also insists that the batch has causal labels."""
    if [targets.kind for targets in batch.naming.layout.all_targets] != ["causal"]:
        raise ConfigError("causal_lm_inputs needs a batch of one field that is chat, packed, or has labels: causal.")
    return arguments_for(batch, model)
