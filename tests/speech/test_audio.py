import hashlib
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.errors import BadFile
from feedline.speech.audio import read_recording, to_float
from tests.support import flip_byte, noise, write_audio

# Multiples of 256 survive every bit depth.
COARSE = noise(9000) // 256 * 256


def samples_of(path):
    return to_float(read_recording(path).frames)[:, 0]


def overwrite(path, position, content):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(content)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("a.flac", {"subtype": subtype}) for subtype in ("PCM_S8", "PCM_16", "PCM_24")),
        *(("a.wav", {"subtype": subtype}) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        ("a.wav", {"format": "RF64"}),
        ("a.wav", {"format": "WAVEX"}),
        ("a.wav", {"endian": "BIG"}),
    ],
)
def test_every_encoding_has_one_scale_and_truncation_is_noticed(tmp_path, name, options):
    path = write_audio(
        tmp_path / name, COARSE / 32768 if options.get("subtype") in ("FLOAT", "DOUBLE") else COARSE, **options
    )
    assert np.array_equal(samples_of(path), COARSE / 32768)
    os.truncate(path, path.stat().st_size - 40)
    with pytest.raises(BadFile, match=r"truncated|damaged"):
        read_recording(path)


def test_an_id3_tag_before_flac_is_skipped(tmp_path):
    path = write_audio(tmp_path / "a.flac", COARSE)
    path.write_bytes(b"ID3\x04\0\0\0\0\x01\x02" + bytes(130) + path.read_bytes())
    assert np.array_equal(samples_of(path), COARSE / 32768)


def test_flac_without_a_length_is_decoded_to_its_end_and_its_md5_still_shows_truncation(tmp_path):
    path = write_audio(tmp_path / "a.flac", COARSE)
    overwrite(path, 22, bytes(4))
    assert np.array_equal(samples_of(path), COARSE / 32768)
    os.truncate(path, path.read_bytes().rindex(b"\xff\xf8\x75"))  # At the start of the last frame.
    with pytest.raises(BadFile, match="MD5"):
        read_recording(path)


def test_a_header_that_claims_days_of_sound_is_rejected(tmp_path):
    path = write_audio(tmp_path / "a.flac")
    overwrite(path, 21, b"\xff" * 5)
    with pytest.raises(BadFile, match="4,000 of 68,719,476,735 samples"):
        read_recording(path)


def test_wav_written_to_a_pipe_has_no_length_and_is_read_whole(tmp_path):
    path = write_audio(tmp_path / "a.wav", COARSE)
    overwrite(path, path.read_bytes().index(b"data") + 4, b"\xff" * 4)
    assert np.array_equal(samples_of(path), COARSE / 32768)


@given(share=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_damaged_flac_is_rejected_or_unharmed_never_changed(tmp_path, share, cut):
    path = write_audio(tmp_path / "a.flac", COARSE)
    (os.truncate if cut else flip_byte)(path, int(share * path.stat().st_size))
    try:
        samples = samples_of(path)
    except BadFile:
        return
    assert np.array_equal(samples, COARSE / 32768)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: path.write_bytes(b""), "not FLAC or WAV"),
        (lambda path: path.write_text("<html>404</html>"), "not FLAC or WAV"),
        (lambda path: write_audio(path, np.zeros(0)), "no samples"),
        (lambda path: write_audio(path, np.array([0, np.nan]), subtype="FLOAT"), "NaN"),
        (lambda path: write_audio(path, format="OGG"), "holds OGG"),
        (lambda path: write_audio(path, rate=1), "rate of 1 Hz"),
        (lambda path: None, "cannot be read"),
    ],
)
def test_unusable_files_are_named_with_the_cause(tmp_path, make, reason):
    make(tmp_path / "a.wav")
    with pytest.raises(BadFile, match=rf"a\.wav: .*{reason}"):
        read_recording(tmp_path / "a.wav")


def test_the_flac_testbench_decodes_exactly_or_is_rejected(real_data):
    rejected = set()
    for path in (real_data / "flac").glob("*.flac"):
        try:
            frames = to_float(read_recording(path).frames)
        except BadFile:
            rejected.add(path.name.split(" - ")[0])
            continue
        header = path.read_bytes()[:42]
        bits = (int.from_bytes(header[20:22]) >> 4 & 31) + 1
        raw = (frames * 2 ** (bits - 1)).astype("<i4").reshape(-1, 1).view(np.uint8)[:, : bits // 8]
        assert header[26:] in (hashlib.md5(raw.tobytes()).digest(), bytes(16)), path.name
    # Bit depths of 12, 15 and 20, a change of channels, and a file without a header.
    assert rejected <= {"22", "62", "uncommon 07", "uncommon 02", "uncommon 10"}
