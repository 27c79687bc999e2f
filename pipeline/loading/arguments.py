"""Match a batch's keys to a signature."""

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from pipeline.errors import ConfigError, listed
from pipeline.loading.packed import causal_lm_inputs

if TYPE_CHECKING:
    from pipeline.loading.batch import Batch

_CALL_METHODS = ("forward", "__call__", "_call_impl", "_wrapped_call_impl")
_Kind = inspect.Parameter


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


def arguments_for(batch: "Batch", function: Callable[..., Any], unused: str) -> dict[str, Any]:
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
    chosen = {key: tensor for key, tensor in batch.items() if takes_all or key in named}
    if unused != "ignore" and (left := [key for key in batch if key not in chosen]):
        if unused == "error":
            raise ConfigError(f"{name} does not take {listed(left)}.")
        warnings.warn(f"{name} does not take {listed(left)}.", stacklevel=3)
    return chosen
