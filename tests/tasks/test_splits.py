import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strumamba_dist.common.errors import UserError
from strumamba_dist.tasks.classify.settings import FewShotConfig, draw_episode
from strumamba_dist.tasks.pretrain.settings import probe_samples
from strumamba_dist.tasks.splits import open_splits, share_of_each_class


def keys(samples):
    return [samples.key(index) for index in range(len(samples))]


@given(st.lists(st.integers(-1, 3), max_size=60), st.floats(0, 1), st.integers(0, 99))
def test_a_share_takes_its_part_of_every_class(labels, share, key):
    labels = np.array(labels, int)
    chosen = share_of_each_class(labels, share, key)
    for members in (*(labels == label for label in set(labels)), slice(None)):
        assert abs(chosen[members].sum() - share * len(labels[members])) < 1 + 1e-6


def test_validation_is_held_out_of_training(shapes):
    whole, nothing = open_splits(str(shapes), 0)[:2]
    train, held = open_splits(str(shapes), 0.25)[:2]
    assert (nothing, len(held)) == (None, 12)
    assert sorted(keys(train) + keys(held)) == sorted(keys(whole))
    assert keys(open_splits(str(shapes), 0.25)[1]) == keys(held)


@pytest.mark.parametrize(("validation", "message"), [(0.001, "holds out 0"), ("val", "no such")])
def test_an_empty_validation_part_is_refused(shapes, validation, message):
    with pytest.raises(UserError, match=message):
        open_splits(str(shapes), validation)


def test_episodes_are_seeded_and_keep_the_splits_apart(shapes):
    splits = open_splits(str(shapes), 0)

    def episode(number, **changes):
        settings = {"ways": 3, "shots": 4, "queries": 2, "episode": number} | changes
        return draw_episode(splits, FewShotConfig(**settings), seed=0)

    shots, _, queries = episode(0)
    assert np.unique(shots.labels, return_counts=True)[1].tolist() == [4, 4, 4]
    assert sorted(queries.labels) == sorted(2 * list(set(shots.labels)))
    assert len(set(keys(shots))) == 12
    assert {key.split("/")[0] for key in keys(shots)} == {"train"}
    assert {key.split("/")[0] for key in keys(queries)} == {"test"}
    assert keys(episode(0).train) == keys(shots) != keys(episode(1).train)
    with pytest.raises(UserError, match="only 0 classes have 9 train and 2 test"):
        episode(0, shots=9)


def test_the_periodic_probe_scores_samples_it_was_not_fitted_to(shapes):
    train, held = open_splits(str(shapes), 0.25)[:2]
    fitted, scored = probe_samples(train, None, 18)
    assert (len(fitted), len(scored), set(keys(fitted)) & set(keys(scored))) == (12, 6, set())
    assert keys(probe_samples(train, held, 1000)[1]) == keys(held)
    assert probe_samples(train.subset(np.flatnonzero(train.labels == 0)), None, 18) is None
