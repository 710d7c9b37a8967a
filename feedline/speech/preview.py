"""One row of a speech batch as a spectrogram, with the text that its tokens spell."""

import numpy as np
from PIL import Image

from feedline.batch import Batch
from feedline.speech.features.mel import MelTransform
from feedline.speech.stored import StoredSpeech
from feedline.store.reader import Store
from feedline.utils.preview import PANEL_HEIGHT, WIDTH, Strip, greys


def draw_spectrogram(store: Store, batch: Batch, slot: int) -> Strip:
    speech = StoredSpeech(store)
    settings = speech.feature_settings
    if "input_features" in batch:
        features = batch["input_features"][slot].T
    elif "features" in batch:
        features = batch["features"][slot]
    else:
        features = MelTransform(settings)(batch["audio" if "audio" in batch else "input_values"][slot])
    row = int(batch["index"][slot])
    caption = f"{store.index.value('id', row)} ({store.index.value('samples', row) / settings.sample_rate:.1f} s)"
    if "tokens" in batch:
        caption += f": {speech.vocabulary().decode(batch['tokens'][slot, : batch['token_lengths'][slot]])}"
    picture = Image.fromarray(np.rot90(greys(features)))
    return Strip(caption, [picture.resize((WIDTH, PANEL_HEIGHT), Image.Resampling.BOX)])
