"""Imports DeepSpeed without its compiler step, its log noise or MLflow. Import it through here."""

import logging
import sys
import threading
from importlib.abc import MetaPathFinder
from typing import Any

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.installation import give_triton_a_cache

__all__ = ["deepspeed", "require_accelerator"]


class _MlflowHider(MetaPathFinder):
    """DeepSpeed's autotuner imports MLflow if it can: two seconds, with its telemetry on."""

    # In a job of one process, another thread is importing MLflow for the tracker.
    _thread = threading.current_thread()

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "mlflow" and threading.current_thread() is self._thread:
            raise ModuleNotFoundError(name)


give_triton_a_cache()  # on a GPU, DeepSpeed makes a folder in it at import
sys.meta_path.insert(0, _hider := _MlflowHider())
try:
    import deepspeed
finally:
    sys.meta_path.remove(_hider)

# Without this DeepSpeed compiles a shared-memory op on first use, which needs a compiler.
deepspeed.ops.__compatible_ops__ = {}
# Every engine imports Muon, which is unused here. Marking it for compilation would load Inductor.
deepspeed.runtime.compiler.compile = lambda: deepspeed.runtime.compiler.dummy_decorator
deepspeed.utils.logger.setLevel(logging.ERROR)


def require_accelerator(device_type: str) -> None:
    """DeepSpeed would move the weights to the kind of device that it chose at its import."""
    if (chosen := deepspeed.get_accelerator().device_name()) != device_type:
        raise UserError(
            f"this process imported DeepSpeed for {chosen}, so it cannot train on {device_type}: "
            f"use a new process, with DS_ACCELERATOR={device_type} if it imports DeepSpeed itself"
        )
