import json

import numpy as np
import pytest

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding import ShardConfig, write_shard_set
from strumamba_dist.data.sources.recipes import bundled_recipes
from tests.data.sources import (
    by_name,
    cloud,
    findings,
    placement,
    restored,
    shard_files,
    write_files,
)

TETRAHEDRON = "OFF\n4 4 0\n0 0 0\n1 0 0\n0 1 0\n0 0 9\n3 0 1 2\n3 0 1 3\n3 0 2 3\n3 1 2 3\n"


def from_y_up(points):
    return points[:, :3] @ np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])


def stack(labels, seed=0):
    data = np.stack([cloud([seed, n], 20) for n in range(len(labels))])
    return {"data": data, "label": np.array(labels)}


@pytest.mark.parametrize(
    "expected",
    [
        {"a.npy": ("train", None), "test_scan.npy": ("train", None)},
        {"test.npy": ("train", None)},
        {"train.npy": ("train", None), "test.npy": ("test", None)},
        {"scans/a.npy": ("train", None), "scans/b.npy": ("train", None)},
        {
            "cat/a.npy": ("train", "cat"),
            "dog/old/a.npy": ("train", "dog"),
            "x.npy": ("train", None),
        },
        {"Train/a.npy": ("train", None), "validation/a.npy": ("val", None)},
        {"train/cat/a.npy": ("train", "cat"), "test/dog/a.npy": ("test", "dog")},
        {"cat/train/a.npy": ("train", "cat"), "dog/test/a.npy": ("test", "dog")},
        {"all/cat/test/a.npy": ("test", "cat"), "all/dog/a.npy": ("train", "dog")},
    ],
)
def test_a_users_folders(tmp_path, expected):
    assert placement(shard_files(tmp_path, list(expected))) == expected


def test_folders_need_not_be_classes(tmp_path):
    files = {"one/a.h5": stack([1]), "two/a.h5": stack([0]), "shape_names.txt": "cat\ndog\n"}
    by_folder = shard_files(tmp_path / "a", files)
    assert any("overrode their own label" in note for note in by_folder.manifest.notes)
    assert placement(shard_files(tmp_path / "b", files, class_folders=False)) == {
        "one/a.h5": ("train", "dog"),
        "two/a.h5": ("train", "cat"),
    }


def test_notes_and_hidden_files_are_not_data(tmp_path):
    clutter = ["README.txt", "._a.npy", "__MACOSX/a.npy", ".git/a.npy", "photo.jpg"]
    shard_set = shard_files(tmp_path, {"a.npy": cloud(0), **dict.fromkeys(clutter, "words")})
    assert (list(by_name(shard_set)), findings(tmp_path / "shards")) == (["a.npy"], [])
    assert "ignored, as not point files: 1 .jpg" in shard_set.manifest.notes


def test_a_users_point_labels(tmp_path):
    parts = np.arange(300) % 3
    files = {"a.txt": np.c_[cloud(0), parts], "b.txt": np.c_[cloud(1), parts + 1]}
    in_column = shard_files(tmp_path / "a", files, label_column=3)
    beside = shard_files(tmp_path / "b", {"a.txt": cloud(0), "a.seg": parts})
    for shard_set in (in_column, beside):
        np.testing.assert_array_equal(by_name(shard_set)["a.txt"].point_labels, parts)
    samples = open_samples(in_column.url, "train")
    assert (samples.labels.tolist(), samples.category_parts) == ([0, 0], [[0, 1, 2, 3]])


@pytest.mark.parametrize(("axis", "up"), [("x", [1, 0, 0]), ("y", [0, 1, 0]), ("z", [0, 0, 1])])
def test_any_up_axis_becomes_z_without_mirroring(tmp_path, axis, up):
    points = np.vstack([np.eye(3), up])
    turned = restored(by_name(shard_files(tmp_path, {"a.npy": points}, up_axis=axis))["a.npy"])
    np.testing.assert_allclose(turned[3], [0, 0, 1], atol=1e-6)
    assert np.linalg.det(turned[:3]) == pytest.approx(1)


def test_shapenet55(tmp_path):
    names = ["02691156-aa.npy", "03001627-bb.npy", "03001627-cc.npy"]
    files = {f"shapenet_pc/{name}": cloud(n) for n, name in enumerate(names)}
    files |= {"ShapeNet-55/train.txt": "\n".join(names[:2]), "ShapeNet-55/test.txt": names[2]}
    shard_set = shard_files(tmp_path, files)
    assert placement(shard_set) == {
        "shapenet_pc/02691156-aa.npy": ("train", "02691156"),
        "shapenet_pc/03001627-bb.npy": ("train", "03001627"),
        "shapenet_pc/03001627-cc.npy": ("test", "03001627"),
    }
    sample = by_name(shard_set)[f"shapenet_pc/{names[0]}"]
    np.testing.assert_allclose(restored(sample), from_y_up(cloud(0)), atol=1e-6)
    assert any("41,952 train" in note for note in shard_set.manifest.notes)


def test_modelnet_meshes(tmp_path):
    expected = {
        "ModelNet40/airplane/train/airplane_0001.off": ("train", "airplane"),
        "ModelNet40/bathtub/train/bathtub_0001.off": ("train", "bathtub"),
        "ModelNet40/bathtub/test/bathtub_0107.off": ("test", "bathtub"),
    }
    shard_set = shard_files(tmp_path, dict.fromkeys(expected, TETRAHEDRON), mesh_points=500)
    assert (shard_set.manifest.layout, placement(shard_set)) == ("ModelNet40 (meshes)", expected)
    for sample in by_name(shard_set).values():
        assert (len(sample.points), sample.points.std(axis=0).argmax()) == (500, 2)


def test_modelnet_text(tmp_path):
    rows = np.c_[cloud(0), cloud(1)]
    text = "\n".join(",".join(map(str, row)) for row in rows)
    shapes = ["night_stand/night_stand_0001.txt", "bed/bed_0001.txt", "bed/bed_0002.txt"]
    files = dict.fromkeys(shapes, text) | {
        "modelnet40_shape_names.txt": "night_stand\r\nbed\r\n",
        "modelnet40_train.txt": "night_stand_0001\nbed_0001\n",
        "modelnet40_test.txt": "bed_0002\n",
        "modelnet10_shape_names.txt": "bed\n",
        "modelnet10_train.txt": "bed_0001\n",
        "filelist.txt": "\n".join(shapes),
    }
    shard_set = shard_files(tmp_path / "a", files)
    assert shard_set.label_names == ["night_stand", "bed"]
    assert placement(shard_set) == dict(
        zip(shapes, [("train", "night_stand"), ("train", "bed"), ("test", "bed")], strict=True)
    )
    np.testing.assert_allclose(restored(by_name(shard_set)[shapes[0]]), from_y_up(rows), atol=1e-6)
    ten = shard_files(tmp_path / "b", files, recipe="modelnet10-text")
    assert placement(ten) == {"bed/bed_0001.txt": ("train", "bed")}


@pytest.mark.parametrize(("train_files", "up_axis"), [(5, "y"), (2, "z")])
def test_modelnet_hdf5(tmp_path, train_files, up_axis):
    files = {f"ply_data_train{n}.h5": stack([[0], [1]]) for n in range(train_files)}
    files |= {f"ply_data_test{n}.h5": stack([[1], [1]]) for n in range(2)}
    files |= {"shape_names.txt": "airplane\nbathtub\n", "train_files.txt": "data/train0.h5"}
    shard_set = shard_files(tmp_path, files)
    assert shard_set.splits == {"train": 2 * train_files, "test": 4}
    assert placement(shard_set)["ply_data_train1.h5#1"] == ("train", "bathtub")
    assert by_name(shard_set)["ply_data_train0.h5#0"].source_up_axis == up_axis


@pytest.mark.parametrize(
    ("folder", "recipe", "title", "test_file"),
    [
        ("", "auto", "PB-T50-RS", "main_split/test_objectdataset_augmentedrot_scale75.h5"),
        ("", "scanobjectnn-obj-bg", "OBJ-BG", "main_split/test_objectdataset.h5"),
        ("", "scanobjectnn-obj-only", "OBJ-ONLY", "main_split_nobg/test_objectdataset.h5"),
        ("main_split_nobg", "auto", "OBJ-ONLY", "test_objectdataset.h5"),
    ],
)
def test_scanobjectnn_variants_are_never_merged(tmp_path, folder, recipe, title, test_file):
    files = {
        f"{place}/{split}_objectdataset{variant}.h5": stack(labels)
        for place in ("main_split", "main_split_nobg", "split1")
        for variant in ("", "_augmentedrot_scale75")
        for split, labels in (("training", [0, 1, 2]), ("test", [4, 14]))
    }
    source = write_files(tmp_path / "h5_files", files) / folder
    shard_set = write_shard_set(source, tmp_path / "shards", ShardConfig(recipe=recipe))
    assert shard_set.manifest.layout == f"ScanObjectNN {title}"
    assert shard_set.splits == {"train": 3, "test": 2}
    assert placement(shard_set)[f"{test_file}#1"] == ("test", "toilet")


def shapenetpart(shapes, **lists):
    return shapes | {
        "synsetoffset2category.txt": "Bag\t02773838\nChair\t03001627\n",
        **{
            f"train_test_split/shuffled_{split}_file_list.json": json.dumps(
                [f"shape_data/03001627/{name}" for name in names]
            )
            for split, names in lists.items()
        },
    }


def test_both_shapenetpart_layouts_give_the_same_samples(tmp_path):
    parts = np.arange(300) % 2
    joined = {"03001627/a.txt": np.c_[cloud(0), cloud(1), parts + 12]}
    apart = {"03001627/points/a.pts": cloud(0), "03001627/points_label/a.seg": parts + 1}
    for name, shapes in (("joined", joined), ("apart", apart)):
        shard_set = shard_files(tmp_path / name, shapenetpart(shapes, train=["a"]))
        assert shard_set.category_parts == [[4, 5], [12, 13, 14, 15]]
        assert len(shard_set.part_names) == 50
        (sample,) = by_name(shard_set).values()
        assert shard_set.label_names[sample.label] == "Chair"
        np.testing.assert_array_equal(sample.point_labels, parts + 12)
        np.testing.assert_allclose(restored(sample), from_y_up(cloud(0)), atol=1e-6)


def test_faults_in_split_lists_and_part_files_are_reported(tmp_path):
    shapes = {f"03001627/points/{name}.pts": cloud(0, 3) for name in "abcdef"}
    labels = {"a": "1 2 3", "b": "1 2 3", "c": "1 2 5", "d": "1 2", "f": "1 1 1"}
    shapes |= {f"03001627/points_label/{name}.seg": text for name, text in labels.items()}
    files = shapenetpart(shapes, train=[*"aabcde", "gone"], test=["b"])
    assert shard_files(tmp_path, files, max_bad_share=0.5).splits == {"train": 2, "test": 1}
    reported = {
        f["file"].split("/")[-1]: (f["kind"], f["reason"]) for f in findings(tmp_path / "shards")
    }
    assert {name: kind for name, (kind, _) in reported.items()} == {
        "a.pts": "repeated",
        "b.pts": "overlap",
        "f.pts": "unlisted",
        "gone.txt": "missing",
        **dict.fromkeys(["c.pts", "d.pts", "e.pts"], "unreadable"),
    }
    for name, cause in (("c.pts", "parts 12 to 16"), ("d.pts", "2 labels"), ("e.pts", "missing")):
        assert cause in reported[name][1]


def test_a_known_data_set_does_not_hide_its_neighbours(tmp_path):
    files = {"ModelNet40/airplane/train/airplane_0001.off": TETRAHEDRON, "mine/a.npy": cloud(0)}
    with pytest.raises(UserError, match=r"other point files such as mine/a\.npy"):
        shard_files(tmp_path, files)
    assert shard_files(tmp_path, files, recipe="none").splits == {"train": 2}


def test_a_users_own_recipe(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "{title: Mine, layout: stacks, up_axis: x, markers: [a.h5], splits: {val: a.h5}}"
    )
    shard_set = shard_files(tmp_path, {"a.h5": stack([0, 2])}, recipe=str(recipe))
    assert placement(shard_set) == {"a.h5#0": ("val", "0"), "a.h5#1": ("val", "2")}
    with pytest.raises(UserError, match="needs ShapeNet-55/train"):
        shard_files(tmp_path, {}, recipe="shapenet55")
    with pytest.raises(UserError, match=", ".join(bundled_recipes())):
        shard_files(tmp_path, {}, recipe="shapenet56")


def test_real_modelnet40(real_data, tmp_path):
    shard_set = write_shard_set(real_data / "modelnet40", tmp_path)
    assert shard_set.splits == {"train": 9843, "test": 2468}
    counts = np.bincount(open_samples(tmp_path, "train").labels)
    assert counts[shard_set.label_names.index("chair")] == 889


def test_real_chairs(real_data, tmp_path):
    shard_set = write_shard_set(real_data / "chairs-parts", tmp_path)
    assert shard_set.splits == {"train": 150, "test": 50}
    assert (shard_set.label_names, shard_set.category_parts) == (["chair"], [[0, 1, 2, 3]])


@pytest.mark.parametrize(
    ("suffix", "splits", "kinds"),
    [
        ("", {"train": 16}, set()),
        ("_normal", {"train": 2, "test": 2}, {"missing", "repeated", "overlap", "unlisted"}),
    ],
)
def test_real_shapenetpart(real_data, tmp_path, suffix, splits, kinds):
    source = real_data / "shapenetpart" / f"shapenetcore_partanno_segmentation_benchmark_v0{suffix}"
    shard_set = write_shard_set(source, tmp_path)
    assert shard_set.splits == splits
    assert {finding["kind"] for finding in findings(tmp_path)} == kinds
    for sample in by_name(shard_set).values():
        categories = {shard_set.part_names[part].split("/")[0] for part in sample.point_labels}
        assert categories == {shard_set.label_names[sample.label]}
