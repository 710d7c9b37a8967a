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
    features = batch["features"][slot] if "features" in batch else MelTransform(settings)(batch["audio"][slot])
    row = int(batch["index"][slot])
    caption = f"{store.index.value('id', row)} ({store.index.value('samples', row) / settings.sample_rate:.1f} s)"
    if "tokens" in batch:
        caption += f": {speech.vocabulary().decode(batch['tokens'][slot])}"
    picture = Image.fromarray(np.rot90(greys(features)))
    return Strip(caption, [picture.resize((WIDTH, PANEL_HEIGHT), Image.Resampling.BOX)])
