"""`not-compiled`"""

import contextlib
from collections.abc import Iterator

from feedline.compat.keras import graph_mode_attributes
from feedline.doctor.case import Case
from feedline.doctor.findings import NotMade, first_line
from feedline.utils.formatting import duration

# XLA gains a little on most graphs, at the price of compiling each shape, so it has to gain a lot.
_GAIN_OVER_EAGER = 1.5
_GAIN_OVER_GRAPH = 3.0
_SECONDS_THAT_MATTER = 0.002
_COMPILE_SECONDS = 6


def check(case: Case) -> Iterator[tuple[float, str, str]]:
    subject = case.keras
    model = case.keras.model
    import keras

    backend = keras.backend.backend()
    if backend == "torch":
        if model.jit_compile:
            return
        raise NotMade("torch.compile takes minutes; try compile(jit_compile=True) yourself")
    everywhere = backend == "tensorflow" and __import__("tensorflow").config.functions_run_eagerly()
    eager = everywhere or model.run_eagerly or (backend == "jax" and not model.jit_compile)
    own_cell = any(type(layer) is keras.layers.RNN for layer in subject.layers(keras.layers.RNN))
    # On a CPU, XLA helps loops of small operations, and can make convolutions far slower.
    try_xla = backend == "jax" or ((own_cell or subject.on_accelerator) and len(set(case.shapes)) <= 2)
    trials = {"as a graph": False} if eager and backend == "tensorflow" else {}
    if try_xla and (eager or not model.jit_compile):
        trials["with XLA"] = True

    times = {}
    failure = None
    for name, jit in trials.items():
        try:
            case.need(_COMPILE_SECONDS + 5 * case.step.seconds)
            with _compiled(case, jit=jit, everywhere=everywhere):
                if model.jit_compile == jit:  # Keras turns it down for a model with a cuDNN layer.
                    times[name] = case.time_cached().seconds
        except Exception as error:
            failure = error
    if not times:
        if failure:
            raise (
                failure
                if isinstance(failure, NotMade)
                else NotMade(f"the step does not compile: {first_line(failure)}")
            )
        return
    now = case.step.seconds
    best = min(times, key=times.__getitem__)
    if (
        now > (_GAIN_OVER_EAGER if eager else _GAIN_OVER_GRAPH) * times[best]
        and now - times[best] > _SECONDS_THAT_MATTER
    ):
        measured = ", ".join(f"{duration(seconds)} {name}" for name, seconds in times.items())
        setting = f"compile with run_eagerly=False, jit_compile={trials[best]}"
        fix = f"Remove tf.config.run_functions_eagerly, and {setting}" if everywhere else f"C{setting[1:]}"
        yield (
            now - times[best],
            f"A step takes {duration(now)} {'run eagerly' if eager else 'as a graph'}, {measured}.",
            f"{fix}. That measured {now / times[best]:.1f} times faster.",
        )


@contextlib.contextmanager
def _compiled(case: Case, *, jit: bool, everywhere: bool) -> Iterator[None]:
    from feedline.doctor.keras_subject import attributes_set

    model = case.keras.model
    settings = graph_mode_attributes(model, jit=jit)
    with attributes_set(model, train_function=None, predict_function=None, **settings), contextlib.ExitStack() as stack:
        if everywhere:
            config = __import__("tensorflow").config
            config.run_functions_eagerly(False)
            stack.callback(config.run_functions_eagerly, True)
        yield
