"""Damaged bytes of a shard never reach the user."""

import os
import shutil

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest

import feedline
from feedline.compat.crc32c import crc32c_address
from feedline.compiled.crc32c import crc32c, stream_then_check, stream_with_crc32c
from feedline.store import python_reads
from feedline.store.checksums import ALWAYS_CHECK, BLOCK_BYTES
from feedline.store.gather import gather_as_stored
from feedline.store.reader import Store
from tests.released.versions import KEPT
from tests.store.readers import PREPROCESS, READERS, batches, builder_of, damage_middle, middle_of, swap
from tests.support import cli_in_process, flip_byte, manifest_of, needs, shards_of


def damaged(shard):
    return pytest.raises(feedline.DataError, match=f"{shard.name} is damaged: .*checksum.*`feedline verify`")


@pytest.mark.parametrize("from_library", [True, False])
def test_the_kernels_checksum_is_the_librarys(from_library):
    function = crc32c_address() if from_library else 0
    assert bool(function) == from_library
    content = np.random.default_rng(0).integers(0, 256, BLOCK_BYTES + 9, np.uint8)
    for start in range(9):
        for size in (0, 1, 7, 8, 9, 1007, 1008, 16_321, BLOCK_BYTES):
            part = content[start : start + size]
            assert crc32c(function, part.ctypes.data, size) == google_crc32c.value(part.tobytes())


@pytest.mark.parametrize("stream", [stream_with_crc32c, stream_then_check], ids=["here", "anywhere"])
def test_a_copy_that_checks_gives_the_librarys_checksum(stream):
    random = np.random.default_rng(0)
    content = random.integers(1, 256, 3 * BLOCK_BYTES, np.uint8)
    for size in [*range(450), BLOCK_BYTES, *random.integers(2 * BLOCK_BYTES, size=100).tolist()]:
        start, at = random.integers(64, size=2)
        source, out = content[start : start + size], np.zeros(size + 128, np.uint8)
        found = stream(crc32c_address(), out.ctypes.data + int(at), source.ctypes.data, size)
        assert found == google_crc32c.value(source.tobytes())
        assert out.tobytes() == bytes(at) + source.tobytes() + bytes(128 - at)


@pytest.mark.parametrize("shard_format", ["arrow", "tfrecord"])
@pytest.mark.parametrize("kind", PREPROCESS)
def test_another_reader_can_verify_the_index(sound, kind, shard_format):
    dataset = sound(kind, shard_format)
    manifest = manifest_of(dataset)
    for row in pa.ipc.open_file(dataset / manifest["index"]["name"]).read_all().to_pylist():
        content = shards_of(dataset)[row["shard"]].read_bytes()
        for array in manifest["arrays"]:
            raw = content[row[f"{array}_offset"] :][: row[f"{array}_bytes"]]
            blocks = [raw[start : start + 65536] for start in range(0, len(raw), 65536)]
            assert row[f"crc32c:{array}"] == list(map(google_crc32c.value, blocks))


@pytest.mark.parametrize("reader", READERS)
def test_a_flipped_byte_is_named_also_after_a_sound_epoch(to_damage, reader, either_way_of_reading):
    kind, read, settings = READERS[reader]
    dataset = to_damage(kind)
    running = builder_of(dataset, settings)
    assert list(read(running)) == list(read(builder_of(dataset, settings, checksums=False)))
    shard = damage_middle(dataset, kind)
    for builder in (builder_of(dataset, settings), running):
        with damaged(shard):
            list(read(builder))


@pytest.mark.parametrize("reader", ["features", "cropped samples", "patches", "windows", "arrays examples"])
def test_two_swapped_shards_of_one_size_are_noticed_unless_the_checks_are_off(to_damage, reader):
    kind, read, settings = READERS[reader]
    dataset = to_damage(kind)
    expected = list(read(builder_of(dataset, settings)))
    swap(*shards_of(dataset)[:2])
    assert list(read(builder_of(dataset, settings, checksums=False))) != expected
    with pytest.raises(feedline.DataError, match=r"train-\w+\.arrow is damaged"):
        list(read(builder_of(dataset, settings)))


@pytest.mark.parametrize(("kind", "step"), [("logmel", "noise"), ("pcm", "noise"), ("pcm", "reverb")])
def test_a_damaged_dataset_of_noise_or_responses_is_named(sound, to_damage, kind, step):
    added = to_damage(kind)
    for row in range(4):
        flip_byte(*middle_of(added, kind, row))
    settings = {"augment": [{step: {"dataset": added, "probability": 1}}]}
    with pytest.raises(feedline.DataError, match=rf"{added}/train-\w+\.arrow is damaged"):
        list(batches(builder_of(sound(kind), settings)))
    assert list(batches(builder_of(sound(kind), settings, checksums=False)))


def test_the_right_dataset_of_a_mixture_is_named(sound, to_damage):
    other = to_damage("logmel", "tfrecord")
    settings = {"mix": [{"dataset": other, "weight": 1}]}
    assert len(list(batches(builder_of(sound("logmel"), settings)))) == 4
    with damaged(damage_middle(other, "logmel")):
        list(batches(builder_of(sound("logmel"), settings)))


def test_a_mixture_checks_those_of_its_datasets_that_have_checksums(tmp_path):
    released = KEPT / "dataset-1/speech-logmel-arrow"
    completed = shutil.copytree(released, tmp_path / "completed")
    cli_in_process("verify", completed, "--add-checksums")
    settings = {"mix": [{"dataset": completed, "weight": 1}]}
    assert len(list(batches(builder_of(released, settings)))) == 5
    shard, position = middle_of(completed, "logmel", 0)
    flip_byte(shard, position)
    with damaged(shard):
        list(batches(builder_of(released, settings)))


def test_a_part_of_an_array_needs_only_its_own_blocks(to_damage):
    dataset = to_damage("pcm")
    expected = Store(dataset).read("pcm", 1)
    shard = damage_middle(dataset, "pcm")  # In the third block.
    store, block = Store(dataset), BLOCK_BYTES // 2
    for part in (range(5, 2 * block), range(3 * block, 160_000), range(3 * block + 1, 3 * block + 2)):
        np.testing.assert_array_equal(store.read("pcm", 1, part), expected[part.start : part.stop])
    for part in (range(5, 2 * block + 1), range(3 * block - 1, 160_000)):
        with damaged(shard):
            store.read("pcm", 1, part)


def test_python_checks_a_block_once_until_its_file_changes(to_damage, monkeypatch):
    store, checked, value = Store(to_damage("pcm")), [], google_crc32c.value
    os.utime(store.shard_path(1), (2, 2))
    monkeypatch.setattr(python_reads.google_crc32c, "value", lambda block: checked.append(len(block)) or value(block))
    for _ in range(3):
        store.read("pcm", 1)
    assert sum(checked) == 320_000
    os.utime(store.shard_path(1), (1, 1))
    store.read("pcm", 1)
    assert sum(checked) == 640_000


def test_a_kernel_checks_a_block_once_until_its_file_changes_however_often_that_is(to_damage, either_way_of_reading):
    store = Store(to_damage("arrays"))
    ranges, out = store.ranges("steps"), np.empty((1, 108_000), np.uint8)
    # No block passes a check against these.
    wrong = ranges._replace(checksums=np.frombuffer((~ranges.checksums).tobytes(), np.uint32))

    def passes(places):
        return gather_as_stored(store.files, places, np.array([1]), out) < 0

    os.utime(store.shard_path(1), (0, 0))
    for change in range(1, ALWAYS_CHECK + 10):
        assert not passes(wrong)
        assert passes(ranges)
        assert passes(wrong) == (change < ALWAYS_CHECK)
        os.utime(store.shard_path(1), (change, change))


def test_no_block_is_trusted_while_a_write_may_still_be_under_way(to_damage, either_way_of_reading):
    store = Store(to_damage("arrays"))
    out = np.empty((1, 108_000), np.uint8)
    readers = {
        True: lambda ranges: gather_as_stored(store.files, ranges, np.array([1]), out) < 0,
        False: lambda ranges: store._python_reader.read_into(out[0], ranges, 1, 0),
    }
    for for_kernels, passes in readers.items():
        ranges = store.ranges("steps", for_kernels=for_kernels)
        assert passes(ranges)  # It may have to be compiled.
        os.utime(store.shard_path(1))
        assert passes(ranges)
        assert not passes(ranges._replace(checksums=np.frombuffer((~ranges.checksums).tobytes(), np.uint32)))


def test_a_shard_that_verify_marked_is_refused_until_it_is_restored(tmp_path):
    dataset = shutil.copytree(KEPT / "dataset-1/speech-pcm-arrow", tmp_path / "copy")  # It has no checksums.
    shard = damage_middle(dataset, "pcm")
    cli_in_process("verify", dataset, status=feedline.DataError.exit_status)
    with pytest.raises(feedline.DataError, match=f"{shard.name} is damaged.*feedline preprocess"):
        feedline.Dataset.open(dataset)
    shutil.copyfile(KEPT / "dataset-1/speech-pcm-arrow" / shard.name, shard)
    assert len(list(feedline.Dataset.open(dataset))) == 6
    cli_in_process("verify", dataset)
    assert not os.listdir(dataset / ".feedline/damaged")


@pytest.mark.slow
@pytest.mark.parametrize(("module", "method"), [("torch", "as_torch"), ("nvidia.dali", "as_dali")])
def test_a_backend_passes_the_error_on(to_damage, module, method):
    needs(module)
    dataset = to_damage("logmel")
    with damaged(damage_middle(dataset, "logmel")), builder_of(dataset).pipeline() as pipeline:
        list(getattr(pipeline, method)())


@pytest.mark.slow
def test_a_graph_notices_swapped_flipped_and_emptied_shards(to_damage):
    tf = needs("tensorflow")
    dataset = to_damage("logmel", "tfrecord")
    first, second = shards_of(dataset)[:2]
    graph = builder_of(dataset).pipeline().as_tf(in_graph=True)
    swap(first, second)
    with pytest.raises(feedline.DataError, match=r"train-\w+\.tfrecord is damaged"):
        builder_of(dataset).pipeline().as_tf(in_graph=True)
    swap(first, second)
    shard = damage_middle(dataset, "logmel")
    with pytest.raises(tf.errors.DataLossError):
        list(graph)
    os.truncate(shard, 0)
    with pytest.raises(tf.errors.FailedPreconditionError, match="expected to contain 1 element"):
        list(graph)
