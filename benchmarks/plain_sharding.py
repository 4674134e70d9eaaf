"""The baseline for sharding: the loop that a user would write, with each library's defaults.

python benchmarks/plain_sharding.py SOURCE DEST
"""

import sys
from pathlib import Path

import numpy as np
import webdataset


def read(path: Path) -> np.ndarray:
    if path.suffix == ".npy":
        return np.load(path).astype(np.float64)
    if path.suffix == ".laz":
        import laspy

        return laspy.read(path).xyz
    import trimesh

    return np.asarray(trimesh.load_mesh(path, process=False).sample(8192))


def write_shards(source: Path, destination: Path) -> None:
    destination.mkdir()
    with webdataset.ShardWriter(f"{destination}/%06d.tar", maxsize=64 << 20, verbose=0) as writer:
        for number, path in enumerate(sorted(source.iterdir())):
            points = read(path)
            if not np.isfinite(points).all():
                points = points[np.isfinite(points).all(axis=1)]
            origin = points.mean(axis=0)
            writer.write(
                {
                    "__key__": f"{number:09d}",
                    "points.npy": (points - origin).astype(np.float32),
                    "json": {"name": path.name, "origin": origin.tolist()},
                }
            )


if __name__ == "__main__":
    write_shards(*map(Path, sys.argv[1:]))
