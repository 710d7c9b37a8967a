"""What a pipeline and a replay have in common: backends, meters and closing."""

from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from feedline.errors import require_extra
from feedline.metrics.stats import Stats
from feedline.runtime.stream import Stream

if TYPE_CHECKING:
    from feedline.backends.tensorflow import Selection


class BatchSource:
    _stream: Stream

    def as_tf(self, *, x: "Selection | None" = None, y: "Selection | None" = None) -> Any:
        """One loop as a `tf.data.Dataset` of the same dicts; iterate it again for the next.

        With `x` and `y` it gives `(x, y, weight)` for Keras, and with `x` alone `(x,)`. Each is a key of the batch, a
        list of keys, or a dict from the model's input names to keys.
        """
        require_extra("tensorflow", "tensorflow", "as_tf()")
        from feedline.backends.tensorflow import to_dataset

        return to_dataset(self._stream, x, y)

    def stats(self) -> Stats:
        """Queue depth, wait and time per stage. Print it, or call `.to_dict()`. Safe from any thread."""
        return self._stream.meters.read()

    def close(self) -> None:
        """Stop the threads and free the buffers now; else that happens when this object is dropped."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Close, and turn an error that a framework wrapped back into the original."""
        self.close()
        original = self._stream.failure
        if error is not None and original is not None and error is not original and str(original) in str(error):
            raise original from None
