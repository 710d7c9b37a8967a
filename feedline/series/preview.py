"""One window as lines: its inputs in grey, then its targets in red."""

import numpy as np
from PIL import Image, ImageDraw

from feedline.batch import Batch
from feedline.store.reader import Store
from feedline.utils.preview import PANEL_HEIGHT, WIDTH, Strip

_MAX_COLUMNS = 12


def draw_window(store: Store, batch: Batch, slot: int) -> Strip:
    parts = {key: batch[key][slot, :, :_MAX_COLUMNS] for key in ("inputs", "targets") if key in batch}
    low = min(part.min() for part in parts.values())
    high = max(part.max() for part in parts.values())
    step = (WIDTH - 1) / max(sum(map(len, parts.values())) - 1, 1)
    left = 0
    picture = Image.new("RGB", (WIDTH, PANEL_HEIGHT), "whitesmoke")
    pen = ImageDraw.Draw(picture)
    for part, colour in zip(parts.values(), ("dimgray", "red"), strict=False):
        for heights in ((high - part) / (high - low or 1) * (PANEL_HEIGHT - 1)).T:
            points = list(zip(((left + np.arange(len(part))) * step).tolist(), heights.tolist(), strict=True))
            pen.line([points[0], *points], colour, width=1 if len(points) > 1 else 3)
        left += len(part)
    name = store.index.value("id", int(batch["index"][slot]))
    return Strip(f"{name} from row {batch['start'][slot]}; values from {low:.4g} to {high:.4g}", [picture])
