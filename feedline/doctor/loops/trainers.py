"""Lightning's and Hugging Face's trainers. Each runs its real loop, in a greenlet that waits for every batch."""

import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

from greenlet import getcurrent, greenlet

from feedline.compat.lightning import swap_train_batches
from feedline.doctor.loops.events import Events
from feedline.doctor.loops.saving import WriteGuard
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.tensors import device_of
from feedline.errors import ConfigError

_ENDLESS = 10**9


class _TrainerLoop(ScriptLoop):
    framework = "torch"

    def __init__(self, where: str, events: Events, guard: WriteGuard) -> None:
        super().__init__(where, events, guard)
        self._doctor = getcurrent()

    def take_step(self, batch: Any) -> Any:
        self._resume(batch)

    def _start(self, train: Callable[[], Any], model: Any) -> None:
        """Runs the trainer until it asks for its first batch."""
        self._trainer = greenlet(lambda *batch: train())
        self._resume(None)
        self.device = next(map(device_of, model.parameters()), self.device)

    def _resume(self, batch: Any) -> None:
        self._trainer.switch(batch)
        if self._trainer.dead:
            cause = f"the trainer at {self.where} ended before it could be measured"
            raise ConfigError(f"{cause}. Check that it has training data, and that nothing stops it early.")

    def _handed_batches(self) -> Iterator[Any]:
        while True:
            yield self._doctor.switch()


class LightningLoop(_TrainerLoop):
    def __init__(self, trainer: Any, fit: Callable[[], Any], model: Any, *others: Any) -> None:
        """`fit` is the script's call. It is made with no logger, checkpoint or validation."""
        super().__init__(*others)
        lightning = sys.modules[_lightning_package(trainer)]
        loop = self

        class Handover(lightning.Callback):  # type: ignore[misc,name-defined]
            def on_train_start(self, trainer: Any, module: Any) -> None:
                numbered = ((batch, number, 0) for number, batch in enumerate(loop._handed_batches()))
                loop._loader = swap_train_batches(trainer, numbered)

            def on_train_batch_end(self, trainer: Any, *step: Any) -> None:
                trainer.should_stop = False

        self.is_repeated = trainer.max_epochs != 1
        self._loader: Any = None
        # The two finders save a checkpoint, and load it again.
        saving = tuple(
            getattr(lightning.callbacks, name) for name in ("Checkpoint", "LearningRateFinder", "BatchSizeFinder")
        )
        kept = [each for each in trainer.callbacks if not isinstance(each, saving)]
        trainer.callbacks = [*kept, Handover()]
        trainer.loggers = [lightning.loggers.logger.DummyLogger()] if trainer.loggers else []
        trainer.limit_val_batches = 0
        trainer.num_sanity_val_steps = 0
        trainer.save_checkpoint = lambda *arguments, **named: None
        self._start(fit, model)

    def batches(self) -> Generator[Any, None, None]:
        for batch, *_ in self._loader:
            yield batch


class HuggingFaceLoop(_TrainerLoop):
    """A batch here is a list of all those whose gradients are accumulated, since the Trainer takes them at once."""

    loader_prefix = "dataloader_"

    def __init__(self, trainer: Any, train: Callable[[], Any], *others: Any) -> None:
        """`train` is the script's call. It is made with no reporting, checkpoint or evaluation."""
        super().__init__(*others)
        import transformers

        class KeepTraining(transformers.TrainerCallback):  # type: ignore[misc]
            def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
                control.should_save = False
                control.should_evaluate = False
                control.should_epoch_stop = False
                control.should_training_stop = False

        settings = trainer.args
        self.is_repeated = settings.max_steps > 0 or settings.num_train_epochs > 1
        self._accumulated = settings.gradient_accumulation_steps
        self._loader = trainer.get_train_dataloader()
        trainer.get_train_dataloader = lambda: itertools.chain.from_iterable(self._handed_batches())
        settings.max_steps = _ENDLESS
        settings.eval_on_start = False
        for callback in list(trainer.callback_handler.callbacks):
            if type(callback).__module__.startswith("transformers.integrations"):
                trainer.remove_callback(callback)
        trainer.add_callback(KeepTraining)
        self._start(train, trainer.model)

    def batches(self) -> Generator[Any, None, None]:
        batches = iter(self._loader)
        while group := list(itertools.islice(batches, self._accumulated)):
            yield list(itertools.islice(itertools.cycle(group), self._accumulated))


def _lightning_package(trainer: Any) -> str:
    """Lightning is installed under two names, whose classes do not mix."""
    modules = [parent.__module__ for parent in type(trainer).__mro__]
    return "pytorch_lightning" if "pytorch_lightning.trainer.trainer" in modules else "lightning.pytorch"
