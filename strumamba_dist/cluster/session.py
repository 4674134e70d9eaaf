"""Join the user's Ray cluster, or start a private one that stays on loopback."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants

from strumamba_dist.cluster.machine import EMBEDDED_VARIABLE, answers, running_cluster
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.process import overridden_environment

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    # Unused, and each costs seconds at every start.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_LOOPBACK = {
    EMBEDDED_VARIABLE: "1",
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
            if address := running_cluster():
                stack.callback(ray.shutdown)
                _join(address)
            else:
                _start_embedded(stack)
        # In nested sessions too: importing one of Ray's libraries turns its logging back on.
        for name in ("ray", "ray.data", "ray.train"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        yield


def _join(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS={address} is for submitting: run this command through "
            "`ray job submit --`, or on a node with RAY_ADDRESS=auto"
        )
    # Ray would go on trying for minutes.
    if address != "auto" and not answers(address):
        raise UserError(
            f"no Ray cluster answers at {address}: correct RAY_ADDRESS (HOST:PORT), or unset it"
        )
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    # A wrong token is the first, and another version of Ray or Python the second.
    except (ConnectionError, RuntimeError) as error:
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
