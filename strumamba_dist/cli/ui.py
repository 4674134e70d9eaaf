"""`strumamba ui`: MLflow's pages for the store that jobs here write to."""

import os
import sys

from strumamba_dist.common.errors import UserError
from strumamba_dist.tracking import config

# MLflow's defaults start thirteen processes, most of them for features of language models.
_ONE_PROCESS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_WORKERS": "1"}


def serve_pages(port: int) -> None:
    store = config.tracking_uri()
    if (database := config.sqlite_file(store)) and not database.exists():
        raise UserError(
            f"there is no {database}: run this where the job ran, or set MLFLOW_TRACKING_URI"
        )
    config.check_store(store)
    from strumamba_dist.tracking.client import connect

    newest = connect(store).search_experiments(max_results=1, order_by=["creation_time DESC"])
    page = f"experiments/{newest[0].experiment_id}/runs" if newest else "experiments"
    if store.startswith("http"):
        print(f"Open {config.page_url(store, page)}")
        return
    link = config.page_url(f"http://127.0.0.1:{port}", page)
    print(f"Open {link} in a few seconds. Ctrl-C stops it.", flush=True)
    # In the environment, a database's password does not show in the list of processes.
    variables = config.NO_OUTSIDE_CALLS | _ONE_PROCESS | dict(os.environ)
    variables["MLFLOW_BACKEND_STORE_URI"] = store
    command = ["-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    os.execve(sys.executable, [sys.executable, *command], variables)
