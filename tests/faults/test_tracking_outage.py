import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import strumamba_dist as sd
from strumamba_dist.jobs.training import train
from strumamba_dist.tracking.client import connect
from tests.support import environment, logged, wait_until
from tests.train.runs import micro_config


def mlflow_server(port, folder):
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    return subprocess.Popen(
        [*command, "--workers=1", f"--backend-store-uri=sqlite:///{folder}/server.db"],
        cwd=folder,
        env=environment(**quiet, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def test_training_goes_on_and_everything_arrives_later_once(shapes, tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    uri, out = f"http://someone:hunter2@127.0.0.1:{port}", tmp_path / "run"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)

    def run(*overrides):
        return train(micro_config(shapes, f"out={out}", "launcher=process", *overrides))

    assert "model_uri" not in run("tracking.patience=0")
    printed = capsys.readouterr().out
    assert "Nothing is lost" in printed and sd.load(out / "model").card.lineage["steps"] == 6

    with ThreadPoolExecutor() as pool:
        longer = pool.submit(run, "steps=12", "tracking.patience=300")
        wait_until(lambda: json.loads((out / "result.json").read_text())["steps"] == 12)
        server = mlflow_server(port, tmp_path)
        try:
            result = longer.result()
            assert result["model_uri"] == "models:/encoder/1"
            assert run("steps=12", "zero=3") == result
            client = connect(uri)
            history = client.get_metric_history(result["mlflow_run_id"], "loss")
            assert sorted((point.step, point.value) for point in history) == [*logged(out).items()]
            assert len(history) == 12 and len(client.search_model_versions()) == 1
            assert client.get_run(result["mlflow_run_id"]).data.tags["resumed.zero"] == "3"
            assert sd.load("models:/encoder/1").card.lineage["steps"] == 12
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert "hunter2" not in printed + "".join(capsys.readouterr())
    assert not any(b"hunter2" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
