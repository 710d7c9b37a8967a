"""Randomness as pure functions of (seed, epoch, position). Changing any of them needs a new PLAN_VERSION."""

import numpy as np
from numpy.typing import NDArray

from feedline.compiled import kernel

Numbers = NDArray[np.int64]

# Each use of randomness hashes its own number into the key, so that none echoes another.
STEP_ORDER, BUCKET_ORDER, AUGMENT, PATCH, EPISODE_ORDER, EPISODE, REPLAY = range(1, 8)
GROUP_ORDER, STAGE_ORDER, PASS_ORDER, FOLD = range(8, 12)
FIRST_DEALING, SHARD_DEALING = range(12, 14)

_ROUNDS = 8
# Feistel networks on a handful of bits shuffle unevenly.
_MIN_HALF_BITS = 4


@kernel()
def mix(key: np.uint64, number: int | np.integer) -> np.uint64:
    """Hash a number into a key, with the finaliser of SplitMix64."""
    state = key + (np.uint64(number) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel()
def epoch_key(seed: int, epoch: int, purpose: int) -> np.uint64:
    return mix(mix(mix(np.uint64(0), seed), epoch), purpose)


@kernel()
def below(key: np.uint64, limit: int) -> int:
    """A number in [0, limit)."""
    return int(np.int64(key % np.uint64(limit)))


@kernel()
def uniforms(key: tuple[int, int, int, int], items: Numbers, count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each item. `key` is (seed, epoch, purpose, a number within that purpose)."""
    shared = mix(epoch_key(key[0], key[1], key[2]), key[3])
    numbers = np.empty((len(items), count))
    for slot, item in enumerate(items):
        for column in range(count):
            numbers[slot, column] = (mix(mix(shared, item), column) >> np.uint64(11)) * 2.0**-53
    return numbers


@kernel()
def permuted(position: int, count: int, key: np.uint64) -> int:
    """Where `position` goes in a shuffle of `count` things, found without making the shuffle.

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    half = _MIN_HALF_BITS
    while 1 << (2 * half) < count:
        half += 1
    while True:
        left = position >> half
        right = position & ((1 << half) - 1)
        for turn in range(_ROUNDS):
            left ^= below(mix(mix(key, turn), right), 1 << half)
            left, right = right, left
        position = (left << half) | right
        if position < count:
            return position


@kernel(release_gil=True)
def permutation(count: int, key: tuple[int, int, int, int]) -> Numbers:
    """A whole shuffle, which is much quicker than `permuted` for every position. `key` is as for `uniforms`."""
    shared = mix(epoch_key(key[0], key[1], key[2]), key[3])
    order = np.arange(count)
    for place in range(1, count):
        other = below(mix(shared, place), place + 1)
        order[place], order[other] = order[other], order[place]
    return order


def evenly_spread(count: int, among: int, phase: float) -> Numbers:
    """`count` different places below `among`, at even distances. `phase` is in [0, 1), and shifts them."""
    return (np.arange(count) * among + int(phase * among)) // max(count, 1)


@kernel()
def shuffled_step(step: int, steps: int, seed: int, epoch: int) -> int:
    return permuted(step, steps, epoch_key(seed, epoch, STEP_ORDER))


@kernel()
def deal(
    members: Numbers, positions: tuple[int, int, int], rows: int, shuffle: bool, key: tuple[int, int, int]
) -> Numbers:
    """`members` at `range(*positions)`, filled up to `rows` with -1. `key` is (seed, epoch, bucket)."""
    bucket_key = mix(epoch_key(key[0], key[1], BUCKET_ORDER), key[2])
    dealt = np.full(rows, -1, np.int64)
    for slot, position in enumerate(range(positions[0], positions[1], positions[2])):
        dealt[slot] = members[permuted(position, len(members), bucket_key) if shuffle else position]
    return dealt
