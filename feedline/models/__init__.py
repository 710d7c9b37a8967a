"""Reference Keras 3 models. They need the `tensorflow` extra."""

from feedline.errors import require_extra

require_extra("tensorflow", "keras", "feedline.models")

from feedline.models.dqn import DQN  # noqa: E402
from feedline.models.dqn_training import final_errors, train_dqn  # noqa: E402
from feedline.models.scoring import ErrorRates, error_rates, greedy_decode, score  # noqa: E402
from feedline.models.speech_rnn import SpeechRNN  # noqa: E402

__all__ = ["DQN", "ErrorRates", "SpeechRNN", "error_rates", "final_errors", "greedy_decode", "score", "train_dqn"]
