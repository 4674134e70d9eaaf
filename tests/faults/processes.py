"""The processes of a running job."""

from contextlib import suppress

import psutil


def family(job):
    return psutil.Process(job.pid).children(recursive=True)


def still_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running
