"""The index columns that a vocabulary makes of the text."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.speech.text.vocabulary import Vocabulary


def token_columns(texts: Any, vocabulary: Vocabulary) -> tuple[dict[str, Any], Counter[str]]:
    """Also counts the characters that are not in the vocabulary."""
    values = bytearray()
    unknown = Counter[str]()
    smallest = np.min_scalar_type(len(vocabulary) - 1)
    bounds = np.zeros(len(texts) + 1, np.int64)
    ctc_frames = np.zeros(len(texts), np.int64)
    for row, text in enumerate(texts):
        ids, unknown_characters = vocabulary._encode_with_unknown(text.as_py())
        unknown.update(unknown_characters)
        values += ids.astype(smallest).tobytes()
        bounds[row + 1] = bounds[row] + len(ids)
        # CTC needs a frame for each token, and a blank between equal neighbours.
        ctc_frames[row] = len(ids) + np.count_nonzero(ids[1:] == ids[:-1])
    tokens = pa.LargeListArray.from_arrays(bounds, np.frombuffer(values, smallest))
    return {"tokens": tokens, "ctc_frames": pa.array(ctc_frames)}, unknown
