import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.samples import open_samples
from strumamba_dist.inference.probe import linear_probe
from strumamba_dist.inference.ranks import ALONE
from strumamba_dist.inference.scores import class_scores, confusion_matrix
from strumamba_dist.tasks.segment.scores import shape_iou
from tests.inference.models import SHAPES, untrained, write_parts


def score(model, samples, **options):
    return model.scorer(**options)(samples, ALONE)


def clouds_of(samples):
    return [samples.cloud(index)[0] for index in range(len(samples))]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=40))
def test_scores_match_scikit_learn(pairs):
    truth, predicted = np.array(pairs).T
    confusion = confusion_matrix(truth, predicted, 5)
    np.testing.assert_array_equal(
        confusion, reference.confusion_matrix(truth, predicted, labels=range(5))
    )
    assert class_scores(truth, predicted, "abcde").metrics == pytest.approx(
        {
            "accuracy": 100 * reference.accuracy_score(truth, predicted),
            "class_accuracy": 100 * reference.balanced_accuracy_score(truth, predicted),
            "scored_samples": len(pairs),
        }
    )
    jaccard = reference.jaccard_score(
        truth, predicted, labels=[1, 2, 4], average="macro", zero_division=1
    )
    assert shape_iou(confusion, [1, 2, 4]) == pytest.approx(100 * jaccard)


def test_a_shapes_iou_worked_out():
    truth, predicted = np.array([0, 0, 0, 1, -1]), np.array([0, 0, 1, 1, 0])
    # Part 0 has 2 of 3, part 1 has 1 of 2, and part 2 is rightly absent. The -1 is not counted.
    iou = shape_iou(confusion_matrix(truth, predicted, 4), [0, 1, 2])
    assert iou == pytest.approx(100 * (2 / 3 + 1 / 2 + 1) / 3)


def test_part_scores_average_over_shapes_and_over_categories(tmp_path):
    everything = open_samples(write_parts(tmp_path), "train")
    samples = everything.subset(np.argsort(everything.labels)[7:13])
    assert samples.labels.tolist() == [0, 0, 0, 0, 0, 1]
    # Numbered the other way round from the data.
    names = {"label_names": ["slab", "post"], "part_names": ["3", "2", "1", "0"]}
    model, ious = untrained("segment", **names), []
    for index, label in enumerate(samples.labels):
        points, truth = samples.cloud(index)
        (predicted,) = model.predict([points], category=samples.label_names[label])
        own = [2 * label, 2 * label + 1]
        ious.append(
            100 * reference.jaccard_score(truth, 3 - predicted, labels=own, average="macro")
        )
    scores = score(model, samples).metrics
    assert scores["miou_instance"] == pytest.approx(np.mean(ious))
    assert scores["miou_class"] == pytest.approx((np.mean(ious[:5]) + ious[5]) / 2)
    assert scores["miou_class"] != pytest.approx(scores["miou_instance"])


def test_classes_are_matched_by_name(shapes):
    samples = open_samples(shapes, "train").subset(range(3, 48))
    model = untrained("classify", label_names=["other", *reversed(SHAPES)], seed=1)
    truth = [SHAPES[label] for label in samples.labels]
    scores = score(model, samples, votes=3).metrics
    for name, votes in (("accuracy", 1), ("voted_accuracy", 3)):
        predicted = model.predict(clouds_of(samples), votes=votes)
        assert scores[name] == pytest.approx(100 * reference.accuracy_score(truth, predicted))
    assert scores["accuracy"] > 0
    with pytest.raises(UserError, match="no class 'torus'"):
        score(untrained("classify", label_names=SHAPES[:-1]), samples)


def test_the_probe_is_a_linear_svm_on_standardised_embeddings(shapes):
    model = untrained("pretrain")
    train, test = (open_samples(shapes, split) for split in ("train", "test"))
    known, unknown = (model.embed(clouds_of(samples)) for samples in (train, test))
    scaler = StandardScaler().fit(known)
    svm = LinearSVC(C=0.012).fit(scaler.transform(known), train.labels)
    expected = 100 * svm.score(scaler.transform(unknown), test.labels)
    assert linear_probe(model, train, test).metrics["accuracy"] == pytest.approx(expected)


def test_names_stay_text_in_tables_and_pictures(tmp_path):
    names = ["=1+1", "007", 'a,"b"\nc', r"$\nonsense{$", "\udcff"]
    for name, save in class_scores(np.arange(5), np.zeros(5, int), names).files.items():
        save(str(tmp_path / name))
    with open(tmp_path / "per_class.csv", newline="") as file:
        _, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert rows[:3] == [["'=1+1", 1, 100], ["007", 1, 0], ['a,"b"\nc', 1, 0]]
    assert (tmp_path / "confusion.png").read_bytes().startswith(b"\x89PNG")
