"""Random numbers as pure functions of counters. NumPy's generators may change between releases."""

import numpy as np
import xxhash


def hash_key(*parts: int | str) -> int:
    """A 64-bit key for one purpose, such as `hash_key(seed, "shards", epoch)`."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode(errors="surrogateescape"))


def random_words(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """SplitMix64's output number `counter` from the seed `key`, as uint64. They broadcast."""
    words = (counters.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + np.asarray(key, np.uint64)
    words ^= words >> 30
    words *= 0xBF58476D1CE4E5B9
    words ^= words >> 27
    words *= 0x94D049BB133111EB
    words ^= words >> 31
    return words


def permutation(key: int, length: int) -> np.ndarray:
    return np.argsort(random_words(key, np.arange(length)))  # the words are distinct


def choose_points(keys: np.ndarray, available: np.ndarray, wanted: int) -> np.ndarray:
    """Indices (clouds, wanted) into clouds of `available` (clouds,) points each.

    From a random start, a cloud is cut into `wanted` equal runs and one point is drawn from each.
    So every point is as likely as any other, and none repeats unless all are taken.
    """
    sizes = available.astype(np.int64)[:, None]
    starts = (random_words(keys[:, None], np.arange(1)) % sizes.astype(np.uint64)).astype(np.int64)
    # Clouds often have one size, and then one row of edges serves all.
    edges = np.arange(wanted + 1) * (sizes[:1] if (sizes == sizes[0]).all() else sizes) // wanted
    chosen = edges[:, :-1] + starts
    if sizes.max() > wanted:
        words = random_words(keys[:, None], np.arange(1, 1 + (wanted + 1) // 2))
        draws = words.astype("<u8", copy=False).view("<u4")[:, :wanted]
        chosen += draws * np.diff(edges) >> 32
    chosen -= sizes * (chosen >= sizes)
    return chosen
