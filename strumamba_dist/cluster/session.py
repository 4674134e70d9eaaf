"""Join the user's Ray cluster, or start a private one that stays on loopback."""

import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants
from ray._private.utils import read_ray_address

from strumamba_dist.environment import overridden_environment
from strumamba_dist.errors import UserError

_EMBEDDED = "STRUMAMBA_EMBEDDED_RAY"
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    # Unused, and each costs seconds at every start.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_LOOPBACK = {
    _EMBEDDED: "1",
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # By default workers run at nice 15, and crawl while anything else uses the machine.
    "RAY_worker_niceness": "0",
}


@contextmanager
def ray_session() -> Iterator[None]:
    """Be connected to Ray for the block. Nested sessions share the outermost connection."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(overridden_environment(_QUIET))
            if address := _running_cluster():
                stack.callback(ray.shutdown)
                _join(address)
            else:
                _start_embedded(stack)
        # In nested sessions too: importing one of Ray's libraries turns its logging back on.
        for name in ("ray", "ray.data", "ray.train"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield


def is_embedded() -> bool:
    """Whether this driver or worker belongs to a private, one-machine cluster."""
    return _EMBEDDED in os.environ


def will_embed() -> bool:
    """Whether a session opened now would be on the private cluster."""
    return is_embedded() if ray.is_initialized() else not _running_cluster()


def _running_cluster() -> str | None:
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    # `ray start` leaves its address file behind when the machine goes down.
    return address if (address := read_ray_address()) and _answers(address) else None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


def _join(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS={address} is for submitting: run this command through "
            "`ray job submit --`, or on a node with RAY_ADDRESS=auto"
        )
    # Ray would go on trying for minutes.
    if address != "auto" and not _answers(address):
        raise UserError(
            f"no Ray cluster answers at {address}: correct RAY_ADDRESS (HOST:PORT), or unset it"
        )
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {error}") from error


def _start_embedded(stack: ExitStack) -> None:
    # Ray asks cloud metadata addresses unless this file is in HOME, so its daemons get a
    # private HOME. Workers get the real one back, for credentials and compile caches.
    private_home = stack.enter_context(tempfile.TemporaryDirectory(prefix="strumamba-ray-"))
    Path(private_home, "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = str(Path.home())
    # Ray reads the token once a process, so later sessions must find the same one.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    stack.enter_context(overridden_environment(_LOOPBACK))
    # Ray read the loopback switch when it was imported.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    stack.callback(ray.shutdown)
    with overridden_environment({"PYTHONUSERBASE": site.getuserbase(), "HOME": private_home}):
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": {"HOME": real_home}},
        )
