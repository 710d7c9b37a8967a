"""The synthetic corpora behind the kept datasets. Kept files depend on every value here: add, but change nothing."""

import os
import wave

import nibabel
import numpy as np

RATE = 8000
TEXTS = ["AB", "B A", "É", "AB'", "BÉ", "A B", "BA"]
AFFINE = np.array([[-2.0, 0, 0, 30], [0, 1.5, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]])
COUNTS = {"speech": 6, "volume": 3, "series": 2, "arrays": 6}
HOURS, FIRST_HELD_OUT_HOUR = 16, 11
# An update knows a source by its size and its time of modification.
_MODIFIED = 1_600_000_000


def scrambled(shape, seed, stop):
    """Integers below `stop`, by arithmetic, since NumPy may change its generators."""
    values = [pow(7 + seed, 5 + place, 2**31 - 1) % stop for place in range(np.prod(shape))]
    return np.reshape(values, shape)


def _named(number):
    return {"id": f"e{number}", "split": "validation" if number == 1 else "train"}


def samples(number):
    return (scrambled(400 + 70 * number, number, 16000) - 8000).astype(np.int16)


def utterance(number):
    named = _named(number)
    speaker = f"s{number % 2}"
    return named | {"text": TEXTS[number], "speaker": speaker, "audio": (samples(number) / 32768).astype(np.float32)}


def volume(number):
    shape = (5 + number, 6, 4)
    return _named(number) | {
        "image": (1 + scrambled((*shape, 2), number, 255)).astype(np.uint8),
        "label": scrambled(shape, 10 + number, 3).astype(np.int16),
        "landmarks": np.array([[1.5, 2.25, 3], [number, 4, 0.5]]),
        "affine": AFFINE,
        "source_affine": AFFINE,
    }


def series(number):
    values = scrambled((HOURS, 2), number, 4000) / 8 - 100
    values[4 + number, 1] = np.nan
    times = np.datetime64("2020-01-01T00", "us") + np.arange(HOURS) * np.timedelta64(1, "h")
    return {"series": f"e{number}", "columns": ["load", "heat"], "values": values, "times": times}


def plain_arrays(number):
    return _named(number) | {
        "steps": (scrambled((2 + number, 2), number, 100) / 4).astype(np.float32),
        "mask": scrambled(3, number, 2).astype(bool),
        "label": np.array(number % 3, np.int64),
        "note": TEXTS[number],
    }


def all_plain_arrays(count):
    return map(plain_arrays, range(count))


def examples(kind, count):
    """What a dataset of so many sources must hold, in order."""
    if kind != "series":
        return list(map({"speech": utterance, "volume": volume, "arrays": plain_arrays}[kind], range(count)))
    parts = {"train": slice(FIRST_HELD_OUT_HOUR), "validation": slice(FIRST_HELD_OUT_HOUR, None)}
    return [
        whole | {"id": f"{whole['series']}@{split}", "split": split} | {k: whole[k][rows] for k in ("values", "times")}
        for whole in map(series, range(count))
        for split, rows in parts.items()
    ]


def _write_wav(path, values):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(values.tobytes())


def _write_speech(folder, count):
    lines = ["audio,text,speaker\n"]
    for number in range(count):
        example = utterance(number)
        _write_wav(folder / f"e{number}.wav", samples(number))
        lines.append(f"e{number}.wav,{example['text']},{example['speaker']}\n")
    (folder / "list.csv").write_text("".join(lines), encoding="utf-8")
    return {"path": folder}


def _write_volumes(folder, count):
    for name in ("images", "labels", "landmarks"):
        (folder / name).mkdir()
    for number in range(count):
        example = volume(number)
        for key in ("image", "label"):
            nibabel.save(nibabel.Nifti1Image(example[key], AFFINE), folder / f"{key}s/e{number}.nii")
        np.savetxt(folder / f"landmarks/e{number}.txt", example["landmarks"], "%g", ",")
    return {"path": folder, "landmark_space": "voxel"}


def _write_series(folder, count):
    for number in range(count):
        whole = series(number)
        rows = zip(whole["times"].astype("datetime64[s]"), whole["values"], strict=True)
        lines = [f"{time},{load},{heat}\n" for time, (load, heat) in rows]
        (folder / f"e{number}.csv").write_text("".join(["date,load,heat\n", *lines]))
    return {"path": folder}


def write_source(kind, folder, count):
    """Returns the config's `source`."""
    if kind == "arrays":
        return {"examples": all_plain_arrays, "args": {"count": count}}
    folder.mkdir(parents=True)
    source = {"speech": _write_speech, "volume": _write_volumes, "series": _write_series}[kind](folder, count)
    for path in folder.rglob("*"):
        os.utime(path, (_MODIFIED, _MODIFIED))
    return source


def with_targets(source):
    """Gives each utterance of a written source its own samples, backwards, as its target."""
    folder = source["path"]
    header, *lines = (folder / "list.csv").read_text(encoding="utf-8").splitlines()
    for number in range(len(lines)):
        _write_wav(folder / f"t{number}.wav", samples(number)[::-1])
    rows = [f"{header},clean", *(f"{line},t{number}.wav" for number, line in enumerate(lines))]
    (folder / "list.csv").write_text("\n".join(rows), encoding="utf-8")
    for path in folder.iterdir():
        os.utime(path, (_MODIFIED, _MODIFIED))
    return source | {"columns": {"target": "clean"}}
