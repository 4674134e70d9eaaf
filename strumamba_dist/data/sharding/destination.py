"""Whether a sharding job may write to a folder, and what is already done there."""

import json
import re

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.sharding.format import FORMAT_NAME, JOB_FILE, MANIFEST_FILE, REPORT_FILE
from strumamba_dist.data.sharding.shard_set import ShardSet, is_shard_set

WORK_FOLDER = "unfinished"
REJECTED_FILE = "rejected"  # in the work folder, after too many bad files

_SHARD_FILE = re.compile(r"[A-Za-z0-9_-]+-\d{6,}-\d{3,}\.(tar|idx)")
_INTERRUPTED_WRITE = re.compile(r"\.[0-9a-f]{32}\.partial")


def check_destination(destination: str) -> None:
    """Refuse a place that holds anything but a shard set."""
    if is_shard_set(destination):
        return
    filesystem, path = storage.locate(destination)
    if filesystem.isfile(path):
        raise UserError(f"{destination} is a file, and shards need a folder")
    names = [name for name in storage.list_names(destination) if not name.startswith(".")]
    if names:
        raise UserError(
            f"{destination} is not empty (it holds {names[0]}) and is not a shard set: "
            "choose a new folder"
        )


def claim_destination(destination: str, identity: dict[str, str], overwrite: bool) -> bool:
    """Make the folder this job's, keeping work that the same job left. True if it is finished."""
    job_url = storage.join(destination, JOB_FILE)
    job = {"format": FORMAT_NAME, **identity}
    finished = storage.exists(storage.join(destination, MANIFEST_FILE))
    if finished or storage.exists(job_url):
        earlier = _read_job(job_url)
        if earlier == job and not overwrite:
            return finished
        # After a rejection the user fixes files and reruns, and nothing there is of use.
        rejected = storage.exists(storage.join(destination, WORK_FOLDER, REJECTED_FILE))
        if not overwrite and (finished or not rejected):
            state = "a shard set" if finished else "an unfinished shard set"
            changed = " and ".join(key for key in identity if earlier.get(key) != identity[key])
            raise UserError(
                f"{destination} already holds {state}, made from other {changed}: "
                "choose a new folder, or replace it with overwrite=true"
            )
        _remove_shard_set(destination)
    try:
        storage.write_bytes(job_url, json.dumps(job).encode())
    except OSError as error:
        raise UserError(f"cannot write to {destination}: {error}") from None
    return False


def tidy_destination(shard_set: ShardSet) -> None:
    """Remove the work folder, and what interrupted attempts left."""
    kept = {name for shard in shard_set.shards for name in (shard.tar_file, shard.index_file)}
    for name in set(storage.list_names(shard_set.url)) - kept:
        if name == WORK_FOLDER or _INTERRUPTED_WRITE.fullmatch(name) or _SHARD_FILE.fullmatch(name):
            storage.remove(storage.join(shard_set.url, name))


def _read_job(url: str) -> dict[str, str]:
    try:
        return dict(json.loads(storage.read_bytes(url)))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _remove_shard_set(destination: str) -> None:
    """The marks of finished work go first, so that a kill here leaves nothing that looks whole."""
    names = storage.list_names(destination)
    marks = [name for name in (WORK_FOLDER, MANIFEST_FILE, REPORT_FILE) if name in names]
    for name in [*marks, *filter(_SHARD_FILE.fullmatch, names)]:
        storage.remove(storage.join(destination, name))
