"""Every comparison, with its contenders."""

from comparisons import outputs
from comparisons.definitions import Comparison, Contender

_AUDIO = "seconds of audio"
_NUMPY = "feedline, NumPy"
_TF = "feedline, as_tf"
_TF_STEP = f"{_TF} in a tf.function"
_TF_LOOP = f"{_TF} in an eager loop"
_MASKED = {"dtype": "float32", "augment": ["spec_augment"]}
_RESAMPLED = "feedline, compressed, resampled"
_STORES = {"pcm": "feedline, pcm", "flac": "feedline, flac", "whisper": "feedline, stored features"}
_WARP = {"augment": [{"affine": {"degrees": 15, "scale": "10%"}}]}

COMPARISONS = {
    "speech": Comparison(
        "Speech batches",
        _AUDIO,
        outputs.seconds_of_audio,
        outputs.check_speech,
        [
            Contender("memcpy", "references:copy_speech"),
            Contender(_NUMPY, "with_feedline:speech"),
            Contender(_TF, "with_feedline:speech", {"through_tf": True}),
            Contender("tf.data", "with_tfdata:stored_features"),
            Contender("DALI", "with_dali:stored_features"),
            Contender("Grain", "with_grain:stored_features"),
            Contender("Lhotse", "with_lhotse:stored_features"),
        ],
        [
            (_NUMPY, "memcpy"),
            (_TF, "tf.data"),
            *((_NUMPY, peer) for peer in ("DALI", "Grain", "Lhotse")),
        ],
    ),
    "specaugment": Comparison(
        "Speech in float32 with SpecAugment",
        _AUDIO,
        outputs.seconds_of_audio,
        outputs.check_masked_speech,
        [
            Contender(_NUMPY, "with_feedline:speech", _MASKED),
            Contender(_TF, "with_feedline:speech", _MASKED | {"through_tf": True}),
            Contender("tf.data", "with_tfdata:stored_features", {"masked": True}),
        ],
        [(_TF, "tf.data")],
    ),
    "whisper": Comparison(
        "Whisper's batches, on one core",
        "utterances",
        outputs.utterances_in,
        outputs.check_whisper,
        [
            *(Contender(name, "with_feedline:whisper", {"store": store}, cores=1) for store, name in _STORES.items()),
            Contender("its own extractor", "with_transformers:whisper", cores=1),
        ],
        [(name, "its own extractor") for name in _STORES.values()],
    ),
    "icefall": Comparison(
        "icefall's recipe on stored features, on one core",
        _AUDIO,
        outputs.seconds_of_audio,
        outputs.check_icefall,
        [Contender("feedline", "with_feedline:icefall", cores=1), Contender("Lhotse", "with_lhotse:icefall", cores=1)],
        [("feedline", "Lhotse")],
    ),
    "gil": Comparison(
        "Beside a thread that holds the GIL",
        _AUDIO,
        outputs.seconds_of_audio,
        outputs.check_speech,
        [
            Contender(_NUMPY, "with_feedline:speech", beside_busy_thread=True),
            Contender(_TF_STEP, "with_feedline:speech_for_tf_step", {"compiled": True}, beside_busy_thread=True),
            Contender(_TF_LOOP, "with_feedline:speech_for_tf_step", {"compiled": False}, beside_busy_thread=True),
            Contender("tf.data decoding FLAC, with no such thread", "with_tfdata:flac"),
        ],
        [(name, "tf.data decoding FLAC, with no such thread") for name in (_NUMPY, _TF_STEP, _TF_LOOP)],
    ),
    "log-mels": Comparison(
        "FLAC to log-mel shards",
        _AUDIO,
        outputs.amount_of_job,
        outputs.check_log_mels,
        [
            Contender("libsndfile, decoding alone", "references:decode", {"library": "libsndfile"}, cores=1),
            Contender("dr_flac, decoding alone", "references:decode", {"library": "dr_flac"}, cores=1),
            Contender("feedline, one core", "with_feedline:log_mels", cores=1),
            Contender("feedline, two cores", "with_feedline:log_mels", cores=2),
            Contender("Lhotse, one core", "with_lhotse:log_mels", cores=1),
            Contender("Lhotse, two cores", "with_lhotse:log_mels", cores=2),
        ],
        [
            ("feedline, one core", "libsndfile, decoding alone"),
            ("feedline, one core", "dr_flac, decoding alone"),
            ("feedline, one core", "Lhotse, one core"),
            ("feedline, two cores", "feedline, one core"),
            ("feedline, two cores", "Lhotse, two cores"),
        ],
        times="jobs",
    ),
    "resampling": Comparison(
        "NIfTI to resampled shards",
        "volumes",
        outputs.amount_of_job,
        outputs.check_resampled,
        [Contender("feedline", "with_feedline:resampled"), Contender("MONAI", "with_monai:resampled")],
        [("feedline", "MONAI")],
        times="jobs",
    ),
    "patches": Comparison(
        "Patches",
        "patches",
        outputs.patches_in,
        outputs.check_patches,
        [
            Contender("memcpy", "references:copy_patches"),
            Contender("memcpy, two threads", "references:copy_patches", {"threads": 2}),
            Contender("feedline", "with_feedline:patches"),
            Contender("MONAI", "with_monai:patches"),
            Contender("MONAI, stripped", "with_monai:patches", {"stripped": True}),
        ],
        [("feedline", "MONAI"), ("feedline", "MONAI, stripped"), ("feedline", "memcpy, two threads")],
    ),
    "warp": Comparison(
        "Patches with an affine warp",
        "patches",
        outputs.patches_in,
        outputs.check_patches,
        [
            Contender("feedline", "with_feedline:patches", _WARP),
            Contender("MONAI, stripped", "with_monai:patches", {"warp": True, "stripped": True}),
        ],
        [("feedline", "MONAI, stripped")],
    ),
    "nnunet": Comparison(
        "Patches with nnU-Net's recipe, on one core",
        "patches",
        outputs.patches_in,
        outputs.check_recipe,
        [
            Contender("feedline", "with_feedline:recipe", cores=1),
            Contender("feedline, compressed", "with_feedline:recipe", {"compress": True}, cores=1),
            Contender("nnU-Net", "with_nnunet:recipe", cores=1),
            Contender(_RESAMPLED, "with_feedline:recipe", {"compress": True, "resampled": True}, cores=1),
            Contender("nnU-Net, resampled", "with_nnunet:recipe", {"resampled": True}, cores=1),
        ],
        [("feedline", "nnU-Net"), ("feedline, compressed", "nnU-Net"), (_RESAMPLED, "nnU-Net, resampled")],
    ),
    "replay": Comparison(
        "Replay",
        "batches",
        outputs.count_one,
        outputs.check_frames,
        [
            Contender("memcpy", "references:copy_frames"),
            Contender("feedline, stride 1", "with_feedline:frames", {"scale": (1, 1)}),
            Contender("feedline, stride 3", "with_feedline:frames", {"scale": (3, 9)}),
            Contender("cpprb", "with_cpprb:frames"),
        ],
        [
            ("feedline, stride 1", "cpprb"),
            ("feedline, stride 1", "memcpy"),
            ("feedline, stride 3", "memcpy"),
        ],
    ),
    "series": Comparison(
        "Windows of a time series",
        "windows",
        outputs.windows_in,
        outputs.check_windows,
        [
            Contender(_NUMPY, "with_feedline:windows"),
            Contender(_TF, "with_feedline:windows", {"through_tf": True}),
            Contender("Keras", "with_keras:windows"),
        ],
        [(_NUMPY, "Keras"), (_TF, "Keras")],
    ),
    "start-up": Comparison(
        "Start-up",
        "commands",
        outputs.count_one,
        None,
        [
            Contender("feedline --help", "with_feedline:help_command"),
            Contender("a script's first speech batch", "with_feedline:first_batch_script"),
        ],
        [],
        times="commands",
    ),
}
