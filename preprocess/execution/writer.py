"""Puts what a task converts into its shards, in whichever process writes them."""

from feedline.preprocess.execution.converter import Outcome, Unit
from feedline.preprocess.execution.tasks import TaskResult
from feedline.preprocess.output.receipts import ExampleLayout
from feedline.preprocess.output.shards import ShardPacker, ShardTarget
from feedline.preprocess.preprocessor import Converted
from feedline.preprocess.sources.discovery import Rejection
from feedline.store.example import DoesNotFit


class TaskWriter:
    def __init__(self, target: ShardTarget, layout: ExampleLayout | None) -> None:
        self._packer = ShardPacker(target, layout)
        self._result = TaskResult()

    def add(self, unit: Unit, outcomes: list[Outcome]) -> None:
        for source, outcome in zip(unit, outcomes, strict=True):
            if isinstance(outcome, Converted):
                try:
                    self._packer.add(source, outcome)
                except DoesNotFit as error:
                    self._result.rejected.append(Rejection(source.path, str(error)))
            elif isinstance(outcome, Rejection):
                self._result.rejected.append(outcome)
            else:
                self._result.notes[str(outcome)] += 1

    def flush(self) -> None:
        self._packer.flush()

    def take_result(self) -> TaskResult:
        """What was written and rejected since the last call."""
        result = self._result
        result.shards = self._packer.names
        self._result = TaskResult()
        self._packer.names = []
        return result

    def close(self) -> None:
        """Drop the unfinished shards."""
        self._packer.close()
