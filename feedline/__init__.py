"""An input pipeline that keeps a GPU fed and tells you why training is slow."""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import TYPE_CHECKING

from feedline.errors import ConfigError, DataError, FeedlineError, FeedlineWarning, SetupError, plain_errors
from feedline.utils.lazy import lazy_attributes

if TYPE_CHECKING:
    from feedline.agent.environment import LandmarkEnvironment
    from feedline.agent.replay import Replay
    from feedline.builder import DatasetBuilder
    from feedline.dataset import Dataset
    from feedline.doctor.diagnose import diagnose
    from feedline.pipeline import Pipeline
    from feedline.runtime.watch import watch

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "DataError",
    "Dataset",
    "DatasetBuilder",
    "FeedlineError",
    "FeedlineWarning",
    "LandmarkEnvironment",
    "Pipeline",
    "Replay",
    "SetupError",
    "diagnose",
    "plain_errors",
    "watch",
]

# In a checkout, feedline.preprocess lies beside this folder instead of inside it.
if not os.path.isdir(os.path.join(__path__[0], "preprocess")):
    preprocess = module_from_spec(ModuleSpec("feedline.preprocess", None, is_package=True))
    preprocess.__path__.append(os.path.join(os.path.dirname(__path__[0]), "preprocess"))
    sys.modules[preprocess.__name__] = preprocess

_MODULES = {
    "Dataset": "dataset",
    "DatasetBuilder": "builder",
    "LandmarkEnvironment": "agent.environment",
    "Pipeline": "pipeline",
    "Replay": "agent.replay",
    "diagnose": "doctor.diagnose",
    "watch": "runtime.watch",
}
_PACKAGES = ("callbacks", "models", "series", "speech", "volume")
__getattr__ = lazy_attributes(__name__, _MODULES | dict.fromkeys(_PACKAGES, ""))


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__") or name in _PACKAGES)})
