"""Reference Keras 3 models. They run on TensorFlow, torch and JAX."""

from feedline.errors import require_keras

require_keras("feedline.models")

from feedline.models.dqn import DQN  # noqa: E402
from feedline.models.dqn_training import FoundLandmark, final_errors, find_landmarks, train_dqn  # noqa: E402
from feedline.models.scoring import ErrorRates, error_rates, greedy_decode, score  # noqa: E402
from feedline.models.speech_rnn import SpeechRNN  # noqa: E402

__all__ = [
    "DQN",
    "ErrorRates",
    "FoundLandmark",
    "SpeechRNN",
    "error_rates",
    "final_errors",
    "find_landmarks",
    "greedy_decode",
    "score",
    "train_dqn",
]
