"""Text as people save it gives the clean file's points, or a message."""

import numpy as np
import pytest

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers import describe_file, read_points
from tests.data.readers.writers import read_one, saved, text_rows

POINTS = [[1.5, -2.25, 1300.5], [40.25, 0.5, 6.75], [-7.5, 8.25, 9.5]]
SPACES, COMMAS = text_rows(POINTS), text_rows(POINTS, ",")


def rows(template):
    return "".join(template.format(x=x, y=y, z=z, i=i) + "\n" for i, (x, y, z) in enumerate(POINTS))


SAME_POINTS = {
    "byte-order mark and CRLF": "\ufeff" + f"x,y,z\n{COMMAS}".replace("\n", "\r\n"),
    "CR": SPACES.replace("\n", "\r"),
    "Latin-1 comment": b"# caf\xe9\n" + SPACES.encode(),
    "no final newline": SPACES.strip(),
    "aligned": rows("  {x:>9}\t{y:>9}  {z:>9} "),
    "double tabs": rows("{x}\t\t{y}\t\t{z}"),
    "comma and space": rows("{x}, {y}, {z}"),
    "pipes": rows("{x}|{y}|{z}"),
    "trailing delimiter": "x,y,z,\n" + rows("{x},{y},{z},"),
    "empty first column": ",x,y,z\n" + rows(",{x},{y},{z}"),
    "order and case": 'Name,"Z",y, X \n' + rows('"a, b",{z},{y},{x}'),
    "units in names": "Z [m] Y [m] X [m]\n" + rows("{z} {y} {x}"),
    "survey names": "Point;Northing;Easting;Elevation\n" + rows("{i};{y};{x};{z}"),
    "CloudCompare": "//Z,Y,X,R\n3\n" + rows("{z},{y},{x},255"),
    "NumPy header": "# columns: z y x\n" + rows("{z:e} {y:e} {x:e}"),
    "pandas": "0,1,2\n" + COMMAS,
    "pandas with index": ",0,1,2\n" + rows("{i},{x},{y},{z}"),
    "pandas with blanks": "0 1 2\n" + SPACES,
    "unknown names": "a,b,c\n" + COMMAS,
    "title and empty rows": "Site 4, 2024,\n,,\nx,y,z\n-,-,-\n" + rows("{x},{y},{z}\n,,\n"),
    "title of three words": "My first scan\n\n" + SPACES,
    "title with numbers": "Scan 1 of 3 in 2024\n" + SPACES,
    "title that mentions axes": "Exported x y z coordinates of the north wall\n" + SPACES,
    "title as long as a row": "Points x y z\n" + rows("{x},{y},{z},9"),
    "comments": "% a\n" + rows("{x} {y} {z} # b\n// c\n# 1 2 3"),
    "count line": "3\n" + SPACES,
    "several counts": "1\n1.5 -2.25 1300.5 7\n2\n40.25 0.5 6.75 7 1 2 3\n-7.5 8.25 9.5 7 1 2 3\n",
    "joined files": "x,y,z\n" + rows("{x},{y},{z}\n\ufeffx,y,z"),
    "named points": rows("P{i} {x} {y} {z} tree"),
    "omitted last cell": "x,y,z,note\n" + COMMAS.replace("\n", ",ok\n", 1),
    "decimal commas": "x;y;z\n" + text_rows(POINTS, ";").replace(".", ","),
    "decimal commas and blanks": SPACES.replace(".", ","),
    "three-digit decimal commas": rows("{x:.3f} {y:.3f} {z:.3f}").replace(".", ","),
    "quoted decimal commas": rows('"{x}","{y}","{z}"').replace(".", ","),
    "thousands": rows('{x},{y},"{z:,}"'),
    "thousands with dots": rows("{x};{y};{z:_}").replace(".", ",").replace("_", "."),
    "thousands with blanks": rows("{x}\t{y}\t{z:_}").replace("_", " "),
    "Fortran and typeset minus": rows("{x:E} {y:E} {z:E}").replace("E", "D").replace("-2", "−2"),
}


@pytest.mark.parametrize("variant", SAME_POINTS)
def test_variants_give_the_same_points(tmp_path, variant):
    cloud = read_one(saved(tmp_path / "a.txt", SAME_POINTS[variant]))
    assert (cloud.points.tolist(), cloud.dropped) == (POINTS, 0)


REFUSED = {
    "1,234\t2,345\t3,456\n": "option decimal",
    "1,5;2,5;3,5\n1.234;2,5;3,5\n": "line 2: '1.234'",
    "x,y,z\n1,5,2,5,3,5\n": "line 1 names 3 columns but the rows have 6",
    "x,y,z,X\n1,2,3,4\n": "two columns are named x",
    "id,a,b,c\n7,1.5,2.5,3.5\n": "option xyz_columns",
    "x,y,intensity\n1.5,2.5,3.5\n": "option xyz_columns",
    rows("{i},{x},{y},{z}"): "may be a row number",
    "1.5 oops 2.5\n" + SPACES: "line 1: 'oops'",
    "1.5 2.5\n" + SPACES: "line 1: it has 2 values",
    rows("{x} {y} {z} 255") + "1.5 2.5 255\n": "line 4: it has 3 values",
    COMMAS + "Total,1,2\n": "line 4: 'Total'",
    "5\n" + SPACES: "claims 5 points but 3",
    "4\n" + SPACES + "3\n" + SPACES: "claims 4 points but 3",
    "1 2\n3 4\n": "no rows of three",
    "nan nan nan\n": "none of its 1 points is finite",
    SPACES.encode("utf-16"): "save it as UTF-8",
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.items(), ids=list(REFUSED.values()))
def test_unclear_text_is_refused(tmp_path, content, cause):
    with pytest.raises(UserError, match=rf"a\.csv: .*{cause}"):
        read_points(saved(tmp_path / "a.csv", content))


@pytest.mark.parametrize(
    ("content", "options", "point"),
    [
        ("1,234\t2,345\t3,456\n", {"decimal": ","}, [1.234, 2.345, 3.456]),
        ("1,234\t2,345\t3,456\n", {"decimal": "."}, [1234, 2345, 3456]),
        ("id,a,b,c\n7,1,2,3\n", {"xyz_columns": ("c", "B", "a")}, [3, 2, 1]),
        (rows("{i},{x},{y},{z}"), {"xyz_columns": (1, 2, 3)}, POINTS[0]),
        ("0 1 2\n3 4 5\n", {}, [0, 1, 2]),
    ],
)
def test_options_settle_it(tmp_path, content, options, point):
    assert read_one(saved(tmp_path / "a.csv", content), **options).points[0].tolist() == point


@pytest.mark.parametrize("missing", ["", "NA", "NaN", "#N/A", "#DIV/0!", "-1.#IND00", "-nan(ind)"])
def test_missing_values_drop_the_point_and_its_label(tmp_path, missing):
    content = f"x,y,z,Label\n{missing},1,1,{missing}\n" + rows("{x},{y},{z},{i}")
    cloud = read_one(saved(tmp_path / "a.csv", content))
    assert (cloud.points.tolist(), cloud.point_labels.tolist(), cloud.dropped) == (
        POINTS,
        [0, 1, 2],
        1,
    )


def test_labels_by_position(tmp_path):
    path = saved(tmp_path / "a.txt", rows("{x} {y} {z} 0.5 {i}.000000"))
    assert read_one(path).point_labels is None
    assert read_one(path, label_column=-1).point_labels.tolist() == [0, 1, 2]
    for column, cause in [
        (3, "whole numbers"),
        (2, "coordinates"),
        (5, "0 to 4"),
        ("id", "0 to 4"),
    ]:
        with pytest.raises(UserError, match=cause):
            read_one(path, label_column=column)


def test_unusable_labels_do_not_keep_the_points_from_being_read(tmp_path):
    path = saved(tmp_path / "a.csv", "x,y,z,label\n" + rows("{x},{y},{z},0.5"))
    assert read_points(path).tolist() == read_one(path, labels=False).points.tolist() == POINTS
    assert describe_file(path)["points"] == 3


def test_line_numbers_and_points_hold_across_blocks(tmp_path):
    points = np.random.default_rng(0).random((40_000, 3))
    content = "x y z\n" + text_rows(points.tolist())
    np.testing.assert_array_equal(read_points(saved(tmp_path / "a.xyz", content)), points)
    with pytest.raises(UserError, match="line 40002"):
        read_points(saved(tmp_path / "a.xyz", content + "1 2 ?\n"))
