import hashlib
import os
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from feedline.errors import BadFile
from feedline.speech.audio.recording import read_recording
from feedline.speech.audio.samples import conform, to_float
from feedline.speech.config import FeatureSettings
from tests.support import flip_byte, needs, noise, write_audio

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
        ("a.sph", {"format": "NIST"}),
        ("a.sph", {"format": "NIST", "endian": "BIG"}),
        ("a.aiff", {}),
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
    with pytest.raises(BadFile, match="too long: it has more than 2,147,483,647 samples"):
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
        (lambda path: path.write_bytes(b""), "is not audio"),
        (lambda path: path.write_text("<html>404</html>"), "is not audio"),
        (lambda path: write_audio(path, np.zeros(0)), "no samples"),
        (lambda path: write_audio(path, np.array([0, np.nan]), subtype="FLOAT"), "NaN"),
        (lambda path: path.write_text("ffconcat version 1.0\nfile b.wav\n"), "is not audio"),
        (lambda path: write_audio(path, rate=1), "rate of 1 Hz"),
        (lambda path: path.write_bytes(write_audio(path, format="OGG").read_bytes() * 2), "several Ogg streams"),
        (lambda path: None, "cannot be read"),
    ],
)
def test_unusable_files_are_named_with_the_cause(tmp_path, make, reason):
    make(tmp_path / "a.wav")
    write_audio(tmp_path / "b.wav")
    with pytest.raises(BadFile, match=rf"a\.wav: .*{reason}"):
        read_recording(tmp_path / "a.wav")


def test_the_flac_testbench_decodes_to_what_its_checksums_vouch_for(real_data):
    needs("av")
    checked = 0
    for path in (real_data / "flac").glob("*.flac"):
        if not path.name.startswith(("uncommon 02", "uncommon 10")):
            frames, header = to_float(read_recording(path).frames), path.read_bytes()[:42]
            bits = (int.from_bytes(header[20:22]) >> 4 & 31) + 1
            raw = (frames * 2 ** (bits - 1)).astype("<i4").reshape(-1, 1).view(np.uint8)[:, : -(-bits // 8)]
            assert header[26:] == hashlib.md5(raw.tobytes()).digest(), path.name
            checked += 1
    assert checked == 13
    with pytest.raises(BadFile, match=r"uncommon 02 .*damaged"):
        read_recording(next(real_data.glob("flac/uncommon 02*")))


def test_flac_that_starts_at_a_frame_decodes_as_libflac_does_behind_a_header(real_data, tmp_path):
    needs("av")
    path = next(real_data.glob("flac/uncommon 10*"))
    facts = (4096).to_bytes(2) * 2 + bytes(6) + (44100 << 44 | 15 << 36).to_bytes(8) + bytes(16)
    (tmp_path / "a.flac").write_bytes(b"fLaC\x80\0\0\x22" + facts + path.read_bytes())
    assert len(samples_of(path)) == 664669
    assert np.array_equal(samples_of(path), samples_of(tmp_path / "a.flac"))


def checksum(data, polynomial, bits):
    value = 0
    for byte in data:
        value ^= byte << bits - 8
        for _ in range(8):
            value = (value << 1 ^ polynomial * (value >> bits - 1)) & (1 << bits) - 1
    return value.to_bytes(bits // 8)


def verbatim_flac(samples, bits):
    """One uncompressed mono frame at 16 kHz, as RFC 9639 lays it out."""
    md5 = hashlib.md5(b"".join(int(value).to_bytes(-(-bits // 8), "little", signed=True) for value in samples))
    facts = len(samples).to_bytes(2) * 2 + bytes(6) + (16000 << 44 | bits - 1 << 36 | len(samples)).to_bytes(8)
    head = b"\xff\xf8\x70\0\0" + (len(samples) - 1).to_bytes(2)
    packed = "".join(f"{int(value) & (1 << bits) - 1:0{bits}b}" for value in samples)
    frame = head + checksum(head, 0x07, 8) + b"\x02" + int(packed, 2).to_bytes(len(packed) // 8)
    return b"fLaC\x80\0\0\x22" + facts + md5.digest() + frame + checksum(frame, 0x8005, 16)


@pytest.mark.parametrize("bits", [8, 12, 15, 16, 20, 24, 32])
def test_flac_of_any_depth_has_one_scale_and_is_checked(tmp_path, bits):
    needs("av")
    samples = np.linspace(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 256).astype(np.int64)
    (path := tmp_path / "a.flac").write_bytes(verbatim_flac(samples, bits))
    assert np.array_equal(samples_of(path), (samples / 2 ** (bits - 1)).astype(np.float32))
    flip_byte(path, 30)
    with pytest.raises(BadFile, match="MD5"):
        read_recording(path)


def test_without_pyav_the_file_that_needs_it_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.speech.audio.decoders.has_ffmpeg", lambda: False)
    (tmp_path / "a.flac").write_bytes(verbatim_flac(range(256), 12))
    with pytest.raises(BadFile, match=r"a\.flac: .*pip install 'feedline\[codecs\]'"):
        read_recording(tmp_path / "a.flac")


TONE = 0.5 * np.sin(2 * np.pi * 440 * np.arange(48000) / 16000)


def encode_with_ffmpeg(path, codec, samples=TONE, **options):
    av = needs("av")
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux(stream.encode(frame) + stream.encode())


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("a.mp3", {}),
        ("a.ogg", {}),
        ("a.opus", {"format": "OGG", "subtype": "OPUS"}),
        ("a.m4a", "aac"),
        ("a.webm", "libopus"),
    ],
)
def test_lossy_codecs_keep_scale_and_timing_and_truncation_is_noticed(tmp_path, name, how):
    path = tmp_path / name
    write_audio(path, TONE, **how) if isinstance(how, dict) else encode_with_ffmpeg(path, how)
    recording = read_recording(path)
    samples = conform(recording.frames, recording.rate, FeatureSettings(), name)
    assert 48000 <= len(samples) <= 48000 + 1024
    assert np.abs(samples[2000:46000] - TONE[2000:46000]).max() < 0.08
    whole = path.read_bytes()
    for share in (0.5, 0.77, 0.9):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(BadFile, match=r"truncated|damaged"):
            read_recording(path)


def test_mp3_of_varying_rate_without_an_index_is_not_cut_at_the_decoders_guess(tmp_path):
    needs("av")
    path = write_audio(
        tmp_path / "a.mp3",
        np.concatenate([noise(8000), np.zeros(72000, np.int16)]),
        bitrate_mode="VARIABLE",
        compression_level=0,
    )
    data = path.read_bytes()
    path.write_bytes(data[data.index(data[:2], data.index(b"LAME")) :] + b"TAG" + bytes(125))
    assert soundfile.info(path).frames < 70000
    assert 80000 <= len(samples_of(path)) < 83000


def test_mu_law_sphere_decodes_to_the_g711_levels(tmp_path):
    fields = "sample_count -i 4\nsample_n_bytes -i 1\nchannel_count -i 1\nsample_rate -i 8000\nsample_coding -s4 ulaw"
    (tmp_path / "a.sph").write_bytes(f"NIST_1A\n   1024\n{fields}\nend_head\n".encode().ljust(1024) + b"\0\x80\xff\xfe")
    assert (samples_of(tmp_path / "a.sph") * 32768).tolist() == [-32124, 32124, 0, 8]


def test_a_recording_past_the_limit_is_refused_before_it_takes_memory(tmp_path, monkeypatch):
    path = write_audio(tmp_path / "a.flac", np.zeros(9_000_000, np.int16))
    overwrite(path, 22, bytes(4))
    monkeypatch.setattr("feedline.speech.audio.decoders._BLOCK_VALUES", 50_000)
    monkeypatch.setattr("feedline.speech.audio.recording._MAX_UNDECLARED_SAMPLES", 100_000)
    assert len(samples_of(path)) == 9_000_000
    monkeypatch.setattr("feedline.speech.audio.recording.MAX_SAMPLES", 8_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(BadFile, match="too long"):
            read_recording(path)
        with pytest.raises(BadFile, match="too long"):
            conform(np.zeros((30_000, 1), np.int16), 1000, FeatureSettings(sample_rate=384_000), "slow.wav")
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


@given(name=st.sampled_from(["a.mp3", "a.ogg", "a.nist", "a.wav"]), places=st.lists(st.integers(0, 1100), max_size=4))
def test_a_damaged_header_gives_sound_or_a_rejection(tmp_path, name, places):
    path = write_audio(tmp_path / name, COARSE)
    for place in places:
        flip_byte(path, place)
    try:
        frames = read_recording(path).frames
    except BadFile:
        assert places
    else:
        assert np.isfinite(frames).all()
