"""What a newcomer types."""

from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from strumamba_dist.cli import app
from strumamba_dist.cli.overrides import job_from
from strumamba_dist.common.errors import UserError


def strumamba(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False).output


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("pretrain tiny --steps 5", "as steps=VALUE"),
        ("finetune tiny encoder=none", "`strumamba pretrain`. Those of finetune: classify-small"),
        ("pretrain few-shot", "`strumamba finetune`. Those of pretrain: base, large"),
        ("ablate base", "Those of ablate: ablations"),
        ("finetune classify-tiny data=.", "or none to train from scratch"),
        ("ui", "run this where the job ran"),
    ],
)
def test_a_mistake_is_answered_with_its_fix(line, fix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(UserError, match=fix):
        strumamba(line)


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("pretrain", "base data=x"),
        ("finetune", "classify-tiny data=x encoder=none"),
        ("finetune", "shapenetpart data=x encoder=y"),
    ],
)
def test_the_shown_settings_are_a_preset_for_the_same_job(command, arguments, tmp_path):
    (shown := tmp_path / "shown.yaml").write_text(strumamba(f"{command} {arguments} --show"))
    preset, *keys = arguments.split()
    given, again = job_from(command, preset, keys), job_from(command, str(shown), [])
    assert "weight_decay: 0.05" in shown.read_text() and again.flat() == given.flat()
    if "encoder=y" in keys:
        assert again.task.model.model_fields_set == given.task.model.model_fields_set


def test_the_version_is_printed():
    assert strumamba("--version").strip() == version("strumamba-dist")
