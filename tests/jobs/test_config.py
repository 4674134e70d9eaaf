import pytest
from hypothesis import given
from hypothesis import strategies as st

from strumamba_dist.cli.overrides import job_from
from strumamba_dist.common.errors import UserError, redact
from tests.support import finish, start


def resolve(preset, *overrides):
    return job_from("pretrain", str(preset), ["data=shards", *overrides])


def test_overrides_beat_the_file_which_beats_what_it_extends(tmp_path):
    preset = tmp_path / "mine.yaml"
    preset.write_text("\ufeffextends: tiny\r\nepochs: 2\r\nmodel: {depth: 3}\r\nzero: 3\r\n")
    config = resolve(preset, "zero=2", "optimizer.lr=3e-4", "augment.scale=[1,2]")
    assert (config.task.model.width, config.task.model.depth, config.zero) == (96, 3, 2)
    assert (config.optimizer.lr, config.task.augment.scale, config.out) == (
        3e-4,
        (1, 2),
        "runs/mine",
    )
    assert (config.steps, config.total_steps(100)) == (None, 7)


@pytest.mark.parametrize("preset", ["quickstart", "tiny", "base", "large"])
def test_steps_replace_any_presets_length(preset):
    assert resolve(preset, "steps=7").total_steps(10**6) == 7


def test_launcher_process_is_one_worker_unless_more_are_given():
    def workers(*keys):
        return job_from("pretrain", "quickstart", list(keys)).workers

    assert (workers(), workers("launcher=process")) == (2, 1)
    assert workers("workers=4", "launcher=process") == 4


@given(
    st.text(min_size=1).filter(lambda text: not text.startswith("{"))
    | st.sampled_from(["007", "on", "1e3", "[a]", "${HOME}", "a: b", "a=b"])
)
def test_a_path_stays_the_text_that_was_typed(text):
    assert resolve("tiny", f"out={text}").out == text


@pytest.mark.parametrize(("text", "column"), [("6", 6), ("-1", -1), ("class", "class")])
def test_a_column_is_chosen_by_its_place_or_its_name(text, column):
    assert resolve("tiny", f"shard.label_column={text}").shard.label_column == column


def test_a_preset_names_its_command(tmp_path):
    (preset := tmp_path / "mine.yaml").write_text("command: finetune\nsteps: 3")
    with pytest.raises(UserError, match="is a preset of `strumamba finetune`"):
        resolve(preset)


def test_data_sets_can_be_mixed():
    assert resolve("tiny", "data={a: 3, b.v2: 1}").data == {"a": 3, "b.v2": 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("wrokers=2", "unknown key 'wrokers'; did you mean workers"),
        ("lr=0.1", "did you mean optimizer.lr"),
        ("model.widht=8", "did you mean model.width"),
        ("zero=4", "zero=4: input should be 0, 1, 2 or 3"),
        ("workers=5", "batch=32 does not divide by workers=5"),
        ("steps=0", "greater than 0"),
        ("optimizer.lr=nan", "finite"),
        ("model.tokens=4096", "tokens=4096 is more than points=1024"),
        ("objective.mask_ratio=0.001", "masks none"),
        ("tracking.alias=latest", "reserves the alias"),
        ("steps", "not of the form key=value"),
        ("augment.scale=[1", "cannot read the value"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        resolve("tiny", override)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(UserError, match=r"neither a file nor a preset: .*quickstart"):
        resolve("tniy")


@pytest.mark.parametrize("mistake", ["wrokers=2", "data=nowhere"])
def test_a_mistake_is_refused_before_any_heavy_import(tmp_path, mistake):
    program = ("-X", "importtime", "-m", "strumamba_dist")
    status, output = finish(start("pretrain", "quickstart", mistake, cwd=tmp_path, program=program))
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "typer" in imported and not imported & {"ray", "torch", "mlflow", "deepspeed"}
    assert status == 1 and output.splitlines()[-1].startswith("error: ")
    assert "Traceback" not in output and not list(tmp_path.iterdir())


def test_credentials_are_blanked_in_urls():
    text = "postgresql://me:p@ss@db/x and 'https://store/a?signature=abc' but models:/encoder@best"
    assert (
        redact(text) == "postgresql://***@db/x and 'https://store/a?***' but models:/encoder@best"
    )
