"""Sees which DataLoaders and tf.data datasets feed a loop, and serves their batches from changed copies."""

import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from feedline.doctor.loaders import tf_stages
from feedline.doctor.patching import patch
from feedline.doctor.user_code import is_users, users_line

# A worker that does not answer in this time is stuck, as one may be after a fork.
_WORKER_TIMEOUT_SECONDS = 30


class LoaderTracker:
    def __init__(self) -> None:
        self.data_loaders: list[Any] = []
        """Those that the loop's input started, in order, and once for each start."""
        self.datasets: list[Any] = []
        """Likewise for tf.data."""
        self.threads_set_at: str | None = None
        """The line that last called `torch.set_num_threads`."""
        self._made_at = weakref.WeakKeyDictionary[Any, str | None]()
        self._made_in_pass = weakref.WeakSet[Any]()
        self._watching = False
        self._substitute: Callable[[Any], Any] = lambda source: source

    def install(self) -> None:
        wrapt.register_post_import_hook(self._hook_torch, "torch")
        wrapt.register_post_import_hook(self._hook_tensorflow, "tensorflow")

    def allow_several_iterators(self) -> None:
        """The script's own iterator stays open from here on, beside those that the doctor starts."""
        self._substitute = tf_stages.rebuilt

    def made_at(self, data_loader: Any) -> str | None:
        return self._made_at.get(data_loader)

    def is_made_anew(self, data_loader: Any) -> bool:
        """Whether the loop makes it for each pass, as in `for batch in DataLoader(...)`."""
        return data_loader in self._made_in_pass

    def batches_an_epoch(self) -> int | None:
        if self.data_loaders:
            with contextlib.suppress(TypeError):  # An iterable dataset need not have a length.
                return len(self.data_loaders[0])
        return max(int(self.datasets[0].cardinality()), 0) or None if self.datasets else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """What is started in this block is the loop's input."""
        self._watching = True
        try:
            yield
        finally:
            self._watching = False

    def data_loaders_with(self, **settings: Any) -> contextlib.AbstractContextManager[None]:
        """The loop's DataLoaders have these settings in the block, also if it makes them anew for each pass."""
        lines = {self.made_at(loader) for loader in self.data_loaders}

        copies: dict[tuple[str | None, int], Any] = {}

        def substitute(source: Any) -> Any:
            if source not in self._made_at or (line := self.made_at(source)) not in lines:
                return tf_stages.rebuilt(source)
            key = line, id(source.dataset)  # The copy keeps the dataset, and so its id.
            if key not in copies:
                copies[key] = _changed_copy(source, settings)
            return copies[key]

        return self._substituting(substitute)

    def datasets_with(self, change: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
        """Likewise, each of the loop's datasets is replaced by what `change` makes of it."""
        lines = {tf_stages.stages_of(dataset)[-1].where for dataset in self.datasets}

        def substitute(source: Any) -> Any:
            stages = tf_stages.stages_of(source)
            return change(source) if stages and stages[-1].where in lines else tf_stages.rebuilt(source)

        return self._substituting(substitute)

    @contextlib.contextmanager
    def _substituting(self, substitute: Callable[[Any], Any]) -> Iterator[None]:
        before = self._substitute
        self._substitute = substitute
        try:
            yield
        finally:
            self._substitute = before

    def _hook_torch(self, torch: Any) -> None:
        def making(constructor: Any, loader: Any, /, *arguments: Any, **named: Any) -> None:
            constructor(loader, *arguments, **named)
            # Accelerate and Lightning make a copy of the user's loader, which is the one to change.
            by_user = is_users(sys._getframe(2).f_code.co_filename)
            earlier = [line for other, line in self._made_at.items() if other.dataset is loader.dataset]
            self._made_at[loader] = earlier[-1] if earlier and not by_user else users_line()
            if self._watching:
                self._made_in_pass.add(loader)

        def starting(start: Any, loader: Any) -> Any:
            if self._watching:
                self.data_loaders.append(loader)
            return start(self._substitute(loader))

        def setting_threads(original: Any, count: int) -> None:
            if is_users(sys._getframe(2).f_code.co_filename):
                self.threads_set_at = users_line()
            original(count)

        patch(torch.utils.data.DataLoader, "__init__", making)
        patch(torch.utils.data.DataLoader, "__iter__", starting)
        patch(torch, "set_num_threads", setting_threads)

    def _hook_tensorflow(self, tf: Any) -> None:
        def starting(start: Any, dataset: Any) -> Any:
            if self._watching and tf_stages.stages_of(dataset):
                self.datasets.append(dataset)
            return start(self._substitute(dataset))

        tf_stages.record_stages(tf)
        patch(tf.data.Dataset, "__iter__", starting)


def _changed_copy(loader: Any, settings: dict[str, Any]) -> Any:
    changed = copy.copy(loader)
    # Through `vars`, since a DataLoader refuses some of these after its constructor.
    vars(changed).update(settings, _iterator=None)
    if changed.num_workers:
        changed.prefetch_factor = changed.prefetch_factor or 2
        changed.timeout = changed.timeout or _WORKER_TIMEOUT_SECONDS
    return changed
