"""`Batch`: named tensors, with what a training step needs to know about them."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, MutableMapping, ValuesView
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor

from pipeline.errors import listed
from pipeline.loading.model_inputs import arguments_for
from pipeline.loading.naming import Naming
from pipeline.loading.steps import StepTotals


# Lightning casts the floats of a dataclass, and finds the batch size in a mapping.
@MutableMapping.register
@dataclass(slots=True, eq=False, repr=False)
class Batch:
    """Tensors by name, for one rank at one time. It acts as a mapping, except that `len` counts its examples."""

    _tensors: dict[str, Any]  # A string field is a list.
    _examples: int
    step_totals: StepTotals
    is_filler: bool = False
    naming: Naming = Naming()  # noqa: RUF009
    ends_step: bool = True  # whether the optimizer steps after it
    drawn_from: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (dict(self._tensors), *(getattr(self, each.name) for each in fields(self)[1:]))

    def __len__(self) -> int:
        return self._examples

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._tensors:
            raise KeyError(f"{key!r} is not in this batch, which has: {listed(self._tensors)}")
        return self._tensors[key]

    def __setitem__(self, key: str, tensor: Tensor) -> None:
        self._tensors[key] = tensor

    def __getattr__(self, key: str) -> Tensor:
        try:
            return self._tensors[key]
        except KeyError:
            raise AttributeError(f"{key!r} is not in this batch, which has: {listed(self._tensors)}") from None

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __repr__(self) -> str:
        shapes = {key: list(own.shape) if isinstance(own, Tensor) else [len(own)] for key, own in self.items()}
        return f"Batch({', '.join(f'{key}={shape}' for key, shape in shapes.items())})"

    def keys(self) -> KeysView[str]:
        return self._tensors.keys()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def update(self, tensors: Any) -> None:
        self._tensors.update(tensors)

    def pop(self, key: str, *default: Any) -> Any:
        return self._tensors.pop(key, *default)

    def get(self, key: str, default: Any = None) -> Any:
        return self._tensors.get(key, default)

    @property
    def example_weights(self) -> Tensor:
        """1.0 for each example and 0.0 for filler, for losses that know no -100."""
        return (self._tensors[self.naming.served("row")] >= 0).float()

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(
            self, _tensors={key: change(own) if isinstance(own, Tensor) else own for key, own in self.items()}
        )

    def take(self, rows: Tensor) -> "Batch":
        """Some rows of a batch that is neither packed nor time-major."""
        height, numbers = len(self.example_weights), rows.tolist()
        taken = dict(self._tensors)
        for key, own in taken.items():
            if isinstance(own, list | Tensor) and getattr(own, "ndim", None) != 0 and len(own) == height:
                taken[key] = own[rows] if isinstance(own, Tensor) else [own[row] for row in numbers]
        return replace(self, _tensors=taken, _examples=len(rows))

    def to(self, *arguments: Any, **options: Any) -> "Batch":
        """As `Tensor.to`, but a dtype applies to floats alone, as in `Module.to`."""
        dtype = options.pop("dtype", next((each for each in arguments if isinstance(each, torch.dtype)), None))
        device = options.pop("device", next((each for each in arguments if each is not dtype), None))
        return self._mapped(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None, **options))

    def pin_memory(self) -> "Batch":
        return self._mapped(Tensor.pin_memory)

    def arguments_for(
        self,
        function: Callable[..., Any],
        /,
        *more: Mapping[str, Any],
        unused: Literal["ignore", "warn", "error"] = "ignore",
        input_field: str | None = None,
        labels_field: str | None = None,
        keep_packed: bool = True,
        **values: Any,
    ) -> dict[str, Any]:
        """The keyword arguments that a function or module asks for, or that a Hugging Face model takes.

        `more` and `values` offer further arguments, such as a model's output for a loss. The options that name a
        field are for such a model. Without `keep_packed`, it gets a row for each example.
        """
        fields = {"input_field": input_field, "labels_field": labels_field}
        return arguments_for(self, function, unused=unused, keep_packed=keep_packed, further=[*more, values], **fields)
