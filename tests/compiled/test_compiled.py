import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.compiled.floats import narrow_in_software, widen_in_software
from feedline.compiled.memory import stream_copy
from feedline.speech.features.normalization import normalize

ALL_HALVES = np.arange(2**16, dtype=np.uint16)
FINITE_HALVES = ALL_HALVES[np.isfinite(ALL_HALVES.view(np.float16))]


def in_kernel(values, dtype):
    out = np.empty(len(values), dtype)
    normalize(values, np.zeros(1, np.float32), np.ones(1, np.float32), None, out)
    return out


@pytest.mark.parametrize("software", [False, True])
def test_every_finite_float16_widens_as_in_numpy(software):
    widened = [widen_in_software(bits) for bits in FINITE_HALVES] if software else in_kernel(FINITE_HALVES, np.float32)
    assert np.array(widened, np.float32).tobytes() == FINITE_HALVES.view(np.float16).astype(np.float32).tobytes()


@pytest.mark.parametrize("software", [False, True])
def test_narrowing_rounds_as_in_numpy_at_every_tie_and_beside_it(software):
    exact = np.unique(FINITE_HALVES.view(np.float16).astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    narrowed = [narrow_in_software(value) for value in values] if software else in_kernel(values, np.uint16)
    assert np.array_equal(narrowed, values.astype(np.float16).view(np.uint16))


@given(source_start=st.integers(0, 70), target_start=st.integers(0, 70), count=st.integers(0, 300))
def test_stream_copy_at_any_alignment_touches_only_its_target(source_start, target_start, count):
    source = np.arange(1, 401, dtype=np.uint16)[source_start : source_start + count]
    memory, expected = np.zeros(400, np.uint16), np.zeros(400, np.uint16)
    stream_copy(source, memory[target_start : target_start + count])
    expected[target_start : target_start + count] = source
    assert np.array_equal(memory, expected)
