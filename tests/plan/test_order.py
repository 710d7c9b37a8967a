"""The compiled hashes and shuffles beside Python's own integers."""

import numpy as np
import pytest

from feedline.plan import order


def mixed(*numbers, key=0):
    for number in numbers:
        key = (key + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            key = (key ^ key >> shift) * factor % 2**64
    return key


def shuffle_of(count, key):
    side = max(2 ** -(-(count - 1).bit_length() // 2), 16)
    left, right = np.divmod(np.arange(side * side), side)
    for turn in range(8):
        left, right = right, left ^ np.array([mixed(turn, value, key=key) % side for value in range(side)])[right]
    whole = left * side + right
    places = whole[:count]
    while (places >= count).any():
        places = np.where(places < count, places, whole[places])
    return places


def test_the_hash_is_splitmix64():
    assert order.mix(np.uint64(0), 0) == mixed(0) == 0xE220A8397B1DCDAF  # Its published first output.
    expected = [[(mixed(5, 2, 3, 1, item, column) >> 11) / 2**53 for column in range(3)] for item in (0, 2**40)]
    assert order.uniforms((5, 2, 3, 1), np.array([0, 2**40]), 3).tolist() == expected


@pytest.mark.parametrize("count", [1, 7, 256, 257, 5000])
def test_members_and_steps_are_dealt_by_a_feistel_shuffle(count):
    members = np.arange(count) * 3
    expected = members[shuffle_of(count, mixed(9, 4, order.BUCKET_ORDER, 2))][1::2].tolist()
    assert order.deal(members, (1, count, 2), len(expected) + 1, True, (9, 4, 2)).tolist() == [*expected, -1]
    steps = [order.shuffled_step(step, count, 9, 4) for step in range(count)]
    assert steps == shuffle_of(count, mixed(9, 4, order.STEP_ORDER)).tolist()
