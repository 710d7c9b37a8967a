"""Wraps the libraries' calls that start training, take it to other processes, or would end it too early."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import wrapt

from feedline.doctor.loops.events import Events
from feedline.doctor.loops.saving import WriteGuard
from feedline.doctor.loops.script_loop import ScriptLoop
from feedline.doctor.loops.trainers import HuggingFaceLoop, LightningLoop
from feedline.doctor.patching import patch
from feedline.doctor.user_code import users_line
from feedline.errors import ConfigError, FeedlineError


class TrainerHooks:
    def __init__(
        self,
        events: Events,
        guard: WriteGuard,
        *,
        measure: Callable[[Callable[[], ScriptLoop]], NoReturn],
        fail: Callable[[FeedlineError], NoReturn],
    ) -> None:
        """`measure` is given a function that starts the trainer."""
        self._events = events
        self._guard = guard
        self._measure = measure
        self._fail = fail

    def install(self) -> None:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            wrapt.register_post_import_hook(self._hook_lightning, f"{package}.trainer.trainer")
        wrapt.register_post_import_hook(self._hook_transformers, "transformers.trainer")

    def refuse_several_processes(self) -> None:
        """The other ranks would train on, and save, or else wait for one that has stopped."""
        wrapt.register_post_import_hook(self._hook_distributed, "torch")

    def _hook_lightning(self, module: Any) -> None:
        def fitting(fit: Any, trainer: Any, model: Any, *arguments: Any, **named: Any) -> NoReturn:
            self._require_one_process(trainer.world_size)
            call = inspect.signature(fit).bind(trainer, model, *arguments, **named)
            call.arguments.pop("ckpt_path", None)  # A finished run would take no step.
            start = functools.partial(fit, *call.args, **call.kwargs)
            self._measure(functools.partial(LightningLoop, trainer, start, model, *self._context()))

        patch(module.Trainer, "fit", fitting)

    def _hook_transformers(self, module: Any) -> None:
        def training(train: Any, trainer: Any, *arguments: Any, **named: Any) -> NoReturn:
            # Without `resume_from_checkpoint`, which would skip batches.
            start = functools.partial(train, trainer)
            self._measure(functools.partial(HuggingFaceLoop, trainer, start, *self._context()))

        patch(module.Trainer, "train", training)

    def _hook_distributed(self, torch: Any) -> None:
        def spawning(original: Any, fn: Any, args: Any = (), nprocs: int = 1, *others: Any, **named: Any) -> None:
            self._require_one_process(nprocs)
            fn(0, *args)

        def joining(original: Any, *arguments: Any, **named: Any) -> None:
            self._require_one_process(named.get("world_size", 1))
            original(*arguments, **named)
            self._require_one_process(torch.distributed.get_world_size())

        for name in ("spawn", "start_processes"):
            patch(torch.multiprocessing, name, spawning)
        if torch.distributed.is_available():
            patch(torch.distributed, "init_process_group", joining)

    def _context(self) -> tuple[str, Events, WriteGuard]:
        return users_line() or "the script", self._events, self._guard

    def _require_one_process(self, count: int) -> None:
        if count > 1:
            self._fail(
                ConfigError(
                    f"{users_line()} trains in {count} processes, and the doctor measures one. Run it with one device. "
                    "To find a slow rank, record the run and use `feedline report`."
                )
            )


def keep_schedules_going() -> None:
    """torch's one-cycle schedule raises an error after its last step, and the doctor may take more."""

    def stepping(step: Any, schedule: Any, *arguments: Any, **named: Any) -> None:
        if schedule.last_epoch + 1 < schedule.total_steps:
            step(schedule, *arguments, **named)

    def hook(torch: Any) -> None:
        patch(torch.optim.lr_scheduler.OneCycleLR, "step", stepping)

    wrapt.register_post_import_hook(hook, "torch")
