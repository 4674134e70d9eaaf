import itertools
import os
import pickle

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.common.errors import UserError
from strumamba_dist.data import order
from strumamba_dist.data.hashing import choose_points, random_words
from strumamba_dist.data.loader import training_batches
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding import reader
from tests.data.sources import cloud, shard_files


@pytest.fixture
def samples(sorted_set):
    return open_samples(sorted_set.url, "train")


@pytest.fixture(params=[5, 64], ids=["five windows", "one window"])
def any_windows(request, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_SHARDS", request.param)


def joined(batches):
    batches = list(batches)
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def stream(samples, steps, **settings):
    settings = {"seed": 0, "global_batch": 36, "points": 16, **settings}
    return joined(itertools.islice(training_batches(samples, **settings), steps))


@pytest.mark.usefixtures("any_windows")
def test_each_epoch_shows_each_sample_once_in_a_new_order(samples):
    epochs = stream(samples, 20)["ids"].reshape(3, 240)  # 36 does not divide 240
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(240), (3, 1)))
    other_seed = stream(samples, 20, seed=1)["ids"][:240]
    for first, second in itertools.combinations([*epochs, other_seed], 2):
        assert (first == second).mean() < 0.1


@pytest.mark.usefixtures("any_windows")
@pytest.mark.parametrize("world_size", [2, 3, 36])
def test_ranks_slice_one_stream_and_resume_anywhere(samples, world_size):
    whole = stream(samples, 14)
    for step in (0, 6, 13):
        ranks = joined(
            stream(samples, 1, rank=rank, world_size=world_size, start_step=step)
            for rank in range(world_size)
        )
        for key, values in whole.items():
            np.testing.assert_array_equal(ranks[key], values[36 * step : 36 * (step + 1)])


def test_a_far_step_needs_no_replay(samples):
    epoch = stream(samples, 1, global_batch=240, start_step=10**12)
    assert sorted(epoch["ids"]) == list(range(240))


def hashed(*parts):
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def word(seed, counter):
    value = (seed + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def shuffled(seed, items):
    return [items[n] for n in sorted(range(len(items)), key=lambda n: word(seed, n))]


def test_the_order_is_the_documented_one(samples, monkeypatch):
    """docs/shard-format.md, followed in plain Python. Resumed runs rely on it never changing."""
    monkeypatch.setattr(order, "WINDOW_SHARDS", 5)
    seed, epoch, set_key = 7, 3, hashed(7, 0)
    shards = shuffled(hashed(set_key, epoch), range(24))
    ids = []
    for window in range(5):
        members = [10 * shard + row for shard in shards[5 * window :][:5] for row in range(10)]
        ids += shuffled(hashed(set_key, epoch, window), members)
    words = [word(hashed(seed, "positions"), 240 * epoch + place) for place in range(240)]
    batch = stream(samples, 1, seed=seed, global_batch=240, start_step=epoch)
    assert batch["ids"].tolist() == ids
    assert batch["seeds"].tolist() == [value >> 32 for value in words]
    draws = [word(words[0], 1 + run // 2) >> 32 * (run % 2) & 0xFFFFFFFF for run in range(16)]
    places = [(word(words[0], 0) + 4 * run + (4 * draws[run] >> 32)) % 64 for run in range(16)]
    assert batch["point_labels"][0].tolist() == places


def test_a_batch_holds_the_points_and_labels_of_its_ids(samples):
    batch = stream(samples, 14)
    assert {key: values.dtype.name for key, values in batch.items() if key != "points"} == (
        dict.fromkeys(["labels", "ids", "seeds", "point_labels"], "int64")
    )
    np.testing.assert_array_equal(batch["labels"], batch["ids"] // 40)
    for index, points, places in zip(
        batch["ids"], batch["points"], batch["point_labels"], strict=True
    ):
        np.testing.assert_array_equal(points, samples.cloud(index)[0][places])
    assert len(set(batch["seeds"])) == len(batch["seeds"])
    assert 0 <= batch["seeds"].min() < 2**31 < batch["seeds"].max() < 2**32
    first, second = batch["point_labels"][batch["ids"] == 0][:2]
    assert set(first) != set(second)


def test_classes_mix_though_every_shard_holds_one(samples):
    classes = [len(set(batch)) for batch in stream(samples, 20)["labels"].reshape(20, 36)]
    assert min(classes) >= 5


def test_training_holds_one_window_of_shards_open(samples, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_SHARDS", 4)
    before = len(os.listdir("/dev/fd"))
    for _ in itertools.islice(training_batches(samples, seed=0, global_batch=8, points=4), 60):
        assert len(os.listdir("/dev/fd")) - before <= 4


def test_reading_in_order_bounds_its_open_files(samples, monkeypatch):
    monkeypatch.setattr(reader, "MAX_OPEN_SHARDS", 3)
    before = len(os.listdir("/dev/fd"))
    for _ in samples.read(np.arange(len(samples))):
        assert len(os.listdir("/dev/fd")) - before <= 3


@settings(max_examples=100)
@given(sizes=st.lists(st.integers(1, 5000), min_size=1, max_size=4), wanted=st.integers(1, 1200))
def test_chosen_points_repeat_only_when_all_are_taken(sizes, wanted):
    keys = random_words(0, np.arange(len(sizes)))
    for n, chosen in enumerate(choose_points(keys, np.array(sizes), wanted)):
        counts = np.bincount(chosen, minlength=sizes[n])
        assert (len(counts), counts.sum()) == (sizes[n], wanted)
        assert counts.max() - counts.min() <= 1
        alone = choose_points(keys[n : n + 1], np.array(sizes[n : n + 1]), wanted)
        np.testing.assert_array_equal(chosen, alone[0])


@pytest.mark.parametrize("size", [5, 12, 50])
def test_every_point_is_as_likely_to_be_chosen_and_to_be_first(size):
    chosen = choose_points(random_words(0, np.arange(40_000)), np.full(40_000, size), 8)
    for drawn in (chosen.ravel(), chosen[:, 0]):
        np.testing.assert_allclose(np.bincount(drawn), len(drawn) / size, rtol=0.15)


@pytest.mark.usefixtures("any_windows")
def test_a_subset_is_renumbered_and_keeps_each_sample(samples):
    chosen = np.random.default_rng(0).permutation(240)[:72]
    subset = pickle.loads(pickle.dumps(samples.subset(chosen)))
    np.testing.assert_array_equal(subset.labels, samples.labels[chosen])
    np.testing.assert_array_equal(samples.subset(chosen).subset([3]).labels, [chosen[3] // 40])
    assert [subset.key(n) for n in range(72)] == [f"clouds.h5#{n}" for n in chosen]
    assert len({samples.fingerprint, subset.fingerprint, samples.subset([1]).fingerprint}) == 3
    epoch = stream(subset, 2)
    assert sorted(epoch["ids"]) == list(range(72))
    np.testing.assert_array_equal(epoch["labels"], chosen[epoch["ids"]] // 40)
    for own, number in enumerate(chosen):
        np.testing.assert_array_equal(subset.cloud(own)[0], samples.cloud(number)[0])
    with pytest.raises(IndexError):
        samples.subset([240])


def test_sets_mix_by_weight_and_merge_labels_by_name(tmp_path):
    pets = shard_files(tmp_path / "a", [f"{c}/{n}.npy" for c in ("cat", "dog") for n in range(3)])
    files = {"ant/0.npy": cloud(0, 9), "dog/0.npy": cloud(1, 9), "dog/0.seg": "2\n" * 9}
    others = shard_files(tmp_path / "b", files)
    mixed = open_samples({pets.url: 1, others.url: 3}, "train")
    assert (len(mixed), mixed.label_names) == (8, ["cat", "dog", "ant"])
    assert mixed.category_parts == [[], [2], []]
    assert all(mixed.key(n).startswith(mixed.label_names[mixed.labels[n]]) for n in range(8))
    batch = stream(mixed, 12, global_batch=8)
    assert (batch["ids"].reshape(12, 8) < 6).sum(axis=1).tolist() == [2] * 12
    assert np.bincount(batch["ids"]).tolist() == [4] * 6 + [36] * 2
    np.testing.assert_array_equal(batch["labels"], mixed.labels[batch["ids"]])
    has_parts = (batch["ids"] >= 6) & (batch["labels"] == 1)
    np.testing.assert_array_equal(batch["point_labels"][:, 0], np.where(has_parts, 2, -1))
    later = stream(mixed, 1, global_batch=8, start_step=11, rank=1, world_size=2)
    np.testing.assert_array_equal(later["points"], batch["points"][-4:])
    assert mixed.fingerprint != open_samples({pets.url: 1, others.url: 1}, "train").fingerprint


def test_impossible_requests_are_refused_at_once(sorted_set, samples):
    with pytest.raises(UserError, match="no test split, only train"):
        open_samples(sorted_set.url, "test")
    with pytest.raises(UserError, match="positive"):
        open_samples({sorted_set.url: 0}, "train")
    with pytest.raises(UserError, match="does not divide"):
        training_batches(samples, seed=0, global_batch=5, points=4, world_size=2)
    with pytest.raises(UserError, match="no samples"):
        training_batches(samples.subset([]), seed=0, global_batch=4, points=4)
