import numpy as np
import pytest

from feedline.agent.crops import Cropper
from feedline.config.agent import EnvironmentSettings
from feedline.store.reader import Store
from feedline.volume.stored import StoredVolumes
from tests.support import build
from tests.volumes import write_nifti

SIZE, MARGIN = (9, 8, 19), 60


@pytest.mark.parametrize("reading", ["mapped", "read", "compressed"])
def test_the_frames_of_a_walk_are_numpy_slices(tmp_path, monkeypatch, reading):
    random = np.random.default_rng(0)
    volumes = random.integers(1, 256, (2, 60, 30, 40), np.uint8)
    for number, voxels in enumerate(volumes):
        write_nifti(tmp_path / f"in/{number}.nii", voxels)
    build(
        tmp_path / "in",
        tmp_path / "out",
        volume={"dtype": "uint8", "compress": reading == "compressed" and {"tile": 7}},
    )
    if reading == "read":
        monkeypatch.setattr("feedline.store.files._worth_mapping", lambda *_: False)
    # First straight on, until a sliding frame has used up its room either way.
    views = [[0, x, 15, 20, 1] for x in (*range(-6, 66), *range(66, -6, -2))]
    for _ in range(40):
        view = np.array([random.integers(2), *random.integers(5, 26, 3), random.choice([1, 1, 1, 2, 3])])
        for _ in range(15):
            view[1 + random.integers(3, size=random.choice([1, 1, 1, 2]))] += random.integers(-3, 4)
            views.append((view ^ [random.random() < 0.1, 0, 0, 0, 0]).tolist())

    cropper = Cropper(StoredVolumes(Store(tmp_path / "out")), EnvironmentSettings(crop=SIZE))
    frames = cropper.cut(np.array(views), np.empty((len(views), *SIZE), np.uint8))
    padded = np.pad(volumes, [(0, 0), *[(MARGIN, MARGIN)] * 3])
    for frame, (row, *centre, stride) in zip(frames, views, strict=True):
        axes = [MARGIN + at + (np.arange(size) - size // 2) * stride for at, size in zip(centre, SIZE, strict=True)]
        np.testing.assert_array_equal(frame, padded[row][np.ix_(*axes)])
