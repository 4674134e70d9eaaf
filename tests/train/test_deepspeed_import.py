from tests.support import succeed


def test_a_worker_does_not_import_mlflow_and_still_can(tmp_path):
    script = (
        "import sys, strumamba_dist.train.loop; print('mlflow' in sys.modules);"
        "import importlib.util; print(importlib.util.find_spec('mlflow').name)"
    )
    assert succeed(program=("-c", script), cwd=tmp_path).split()[-2:] == ["False", "mlflow"]


def test_an_engines_import_of_muon_does_not_load_inductor(tmp_path):
    script = (
        "import sys, strumamba_dist.train.deepspeed_import;"
        "import deepspeed.runtime.zero.muon.muon_optimizer;"
        "print('torch._inductor.compile_fx' in sys.modules)"
    )
    assert succeed(program=("-c", script), cwd=tmp_path).split()[-1] == "False"
