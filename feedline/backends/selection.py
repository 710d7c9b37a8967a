"""Picks a model's inputs and targets out of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.batch import ArraySpec
from feedline.errors import ConfigError
from feedline.utils.formatting import nearest

Selection = str | Sequence[str] | Mapping[str, str]


class Selector:
    """The structure of an element: the batch's own dict, `(x,)` or `(x, y, weight)`."""

    def __init__(self, specs: Mapping[str, ArraySpec], x: Selection | None, y: Selection | None) -> None:
        if x is None and y is not None:
            raise ConfigError("y needs x; say which keys of the batch are the model's input")
        self._parts: list[Selection] = [] if x is None else [x] if y is None else [x, y]
        self.selects = x is not None
        for key in (key for part in self._parts for key in _keys_of(part)):
            if key not in specs:
                hint = f" Did you mean {match!r}?" if (match := nearest(str(key), specs)) else ""
                raise ConfigError(f"batches have no key {key!r}; they have {', '.join(specs)}.{hint}")
        self._weight_axes = None if y is None else _axes_of_loss(specs[y]) if isinstance(y, str) else 0

    def arrange(self, batch: Mapping[str, Any]) -> Any:
        parts = [_picked(part, batch) for part in self._parts]
        if self._weight_axes is not None:  # The weight keeps filler rows out of the loss.
            parts.append(batch["weight"][:, *[None] * self._weight_axes] if self._weight_axes else batch["weight"])
        return tuple(parts) or dict(batch)


def _axes_of_loss(target: ArraySpec) -> int:
    """Beyond the rows. Keras multiplies loss and weight as NumPy would, and so pairs up their last axes."""
    axes = len(target.shape) - 1
    return 0 if axes < 2 else axes - 1 if target.dtype.kind == "f" else axes


def _keys_of(part: Selection) -> list[str]:
    return [part] if isinstance(part, str) else list(part.values() if isinstance(part, Mapping) else part)


def _picked(part: Selection, batch: Mapping[str, Any]) -> Any:
    if isinstance(part, str):
        return batch[part]
    if isinstance(part, Mapping):
        return {name: batch[key] for name, key in part.items()}
    return tuple(batch[key] for key in part)
