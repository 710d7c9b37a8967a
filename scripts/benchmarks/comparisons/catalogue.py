"""Every comparison, with its sides and targets."""

from comparisons import outputs
from comparisons.sides import Comparison, Side

_AUDIO = "seconds of audio"
_NUMPY = "feedline, NumPy"
_TF = "feedline, as_tf"
_TF_STEP = f"{_TF} in a tf.function"
_TF_LOOP = f"{_TF} in an eager loop"
_MASKED = {"dtype": "float32", "augment": ["spec_augment"]}
_WARP = {"augment": [{"affine": {"degrees": 15, "scale": "10%"}}]}

COMPARISONS = {
    "speech": Comparison(
        "Speech batches",
        _AUDIO,
        outputs.seconds_of_audio,
        outputs.check_speech,
        [
            Side("memcpy", "bare:copy_speech"),
            Side(_NUMPY, "ours:speech"),
            Side(_TF, "ours:speech", {"through_tf": True}),
            Side("tf.data", "with_tfdata:stored_features"),
            Side("DALI", "with_dali:stored_features"),
            Side("Grain", "with_grain:stored_features"),
            Side("Lhotse", "with_lhotse:stored_features"),
        ],
        [
            (_NUMPY, "memcpy", 0.75),
            (_TF, "tf.data", 12),
            *((_NUMPY, peer, None) for peer in ("DALI", "Grain", "Lhotse")),
        ],
    ),
    "masked": Comparison(
        "Speech in float32 with SpecAugment",
        _AUDIO,
        outputs.seconds_of_audio,
        outputs.check_masked_speech,
        [
            Side(_NUMPY, "ours:speech", _MASKED),
            Side(_TF, "ours:speech", _MASKED | {"through_tf": True}),
            Side("tf.data", "with_tfdata:stored_features", {"masked": True}),
        ],
        [(_TF, "tf.data", 12)],
    ),
    "gil": Comparison(
        "Beside a thread that holds the GIL",
        _AUDIO,
        outputs.seconds_of_audio,
        outputs.check_speech,
        [
            Side(_NUMPY, "ours:speech", beside_busy_thread=True),
            Side(_TF_STEP, "ours:speech_for_tf_step", {"compiled": True}, beside_busy_thread=True),
            Side(_TF_LOOP, "ours:speech_for_tf_step", {"compiled": False}, beside_busy_thread=True),
            Side("tf.data decoding FLAC, with no such thread", "with_tfdata:flac"),
        ],
        [(side, "tf.data decoding FLAC, with no such thread", 10) for side in (_NUMPY, _TF_STEP, _TF_LOOP)],
    ),
    "log-mels": Comparison(
        "FLAC to log-mel shards",
        _AUDIO,
        outputs.amount_of_job,
        outputs.check_log_mels,
        [
            Side("libsndfile, decoding alone", "bare:decode", {"library": "libsndfile"}, cores=1),
            Side("dr_flac, decoding alone", "bare:decode", {"library": "dr_flac"}, cores=1),
            Side("feedline, one core", "ours:log_mels", cores=1),
            Side("feedline, two cores", "ours:log_mels", cores=2),
            Side("Lhotse, one core", "with_lhotse:log_mels", cores=1),
            Side("Lhotse, two cores", "with_lhotse:log_mels", cores=2),
        ],
        [
            ("feedline, one core", "libsndfile, decoding alone", 0.75),
            ("feedline, one core", "dr_flac, decoding alone", None),
            ("feedline, one core", "Lhotse, one core", 2.2),
            ("feedline, two cores", "feedline, one core", 1.8),
            ("feedline, two cores", "Lhotse, two cores", None),
        ],
        whole_jobs=True,
    ),
    "resampling": Comparison(
        "NIfTI to resampled shards",
        "volumes",
        outputs.amount_of_job,
        outputs.check_resampled,
        [Side("feedline", "ours:resampled"), Side("MONAI", "with_monai:resampled")],
        [("feedline", "MONAI", 3)],
        whole_jobs=True,
    ),
    "patches": Comparison(
        "Patches",
        "patches",
        outputs.patches_in,
        outputs.check_patches,
        [
            Side("memcpy", "bare:copy_patches"),
            Side("memcpy, two threads", "bare:copy_patches", {"threads": 2}),
            Side("feedline", "ours:patches"),
            Side("MONAI", "with_monai:patches"),
            Side("MONAI, stripped", "with_monai:patches", {"stripped": True}),
        ],
        [("feedline", "MONAI", 12), ("feedline", "MONAI, stripped", None), ("feedline", "memcpy, two threads", None)],
    ),
    "warp": Comparison(
        "Patches with an affine warp",
        "patches",
        outputs.patches_in,
        outputs.check_patches,
        [
            Side("feedline", "ours:patches", _WARP),
            Side("MONAI, stripped", "with_monai:patches", {"warp": True, "stripped": True}),
        ],
        [("feedline", "MONAI, stripped", 10)],
    ),
    "replay": Comparison(
        "Replay",
        "batches",
        outputs.one_batch,
        outputs.check_frames,
        [
            Side("memcpy", "bare:copy_frames"),
            Side("feedline, stride 1", "ours:frames", {"scale": (1, 1)}),
            Side("feedline, stride 3", "ours:frames", {"scale": (3, 9)}),
            Side("cpprb", "with_cpprb:frames"),
        ],
        [
            ("feedline, stride 1", "cpprb", 1),
            ("feedline, stride 1", "memcpy", 1 / 1.5),
            ("feedline, stride 3", "memcpy", 1 / 4),
        ],
    ),
    "windows": Comparison(
        "Windows of a time series",
        "windows",
        outputs.windows_in,
        outputs.check_windows,
        [
            Side(_NUMPY, "ours:windows"),
            Side(_TF, "ours:windows", {"through_tf": True}),
            Side("Keras", "with_keras:windows"),
        ],
        [(_NUMPY, "Keras", None), (_TF, "Keras", None)],
    ),
}
