"""Print, as JSON, the facts of the kernels compiled for each architecture and precision."""

import dataclasses
import json
from functools import partial

import torch

from benchmarks import kernel_report as report


def workload(dtype):
    report.scan_workload(1, 1024, dtype, directions=1)
    report.point_workload(1024)
    report.sampling_workload(65536)
    report.scene_workload()


def odd_sizes():
    report.scan_workload(1, 1, torch.bfloat16, channels=37, states=40, directions=1)
    report.point_workload(1, queries=1, k=1)


if __name__ == "__main__":
    facts = {
        "sm_90 bfloat16": list(report.kernel_facts()),
        "sm_90 float32": report.compile_workload("", partial(workload, torch.float32), 90),
        "sm_80 bfloat16": report.compile_workload("", partial(workload, torch.bfloat16), 80),
        "sm_80 float32": report.compile_workload("", partial(workload, torch.float32), 80),
        "odd sizes": report.compile_workload("", odd_sizes, 90),
    }
    print(json.dumps(facts, default=dataclasses.asdict))
