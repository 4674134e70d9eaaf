"""`strumamba ablate`: pretrain and finetune each variant, and put the scores in one table."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PositiveInt, StringConstraints, model_validator

from strumamba_dist import storage
from strumamba_dist.errors import UserError
from strumamba_dist.inference.tables import Row, write_csv
from strumamba_dist.jobs.claim import exclusive
from strumamba_dist.jobs.config import refuse_other_commands_preset, resolve_config
from strumamba_dist.jobs.finetune import FROM_SCRATCH, FinetuneConfig, run_finetuning
from strumamba_dist.jobs.initial_encoder import adjusted
from strumamba_dist.jobs.job_config import LauncherName
from strumamba_dist.jobs.pretrain import PretrainConfig
from strumamba_dist.jobs.progress import say
from strumamba_dist.jobs.results import refuse_others_folder, write_result
from strumamba_dist.jobs.series import open_series
from strumamba_dist.jobs.training import run_training
from strumamba_dist.settings import Settings
from strumamba_dist.train.folder import RunFolder

_PRETRAINING_COLUMNS = ("state_sensitivity", "probe_accuracy")
_SCORE_COLUMNS = ("validation_accuracy", "accuracy", "miou_class", "miou_instance")

FolderName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class Variant(Settings):
    """Changes to the pretraining job's settings."""

    model: dict[str, Any] = Field(default_factory=dict)
    objective: dict[str, Any] = Field(default_factory=dict)
    pretrained: bool = True


class AblationConfig(Settings):
    data: str = Field(min_length=1)
    out: str = Field(min_length=1)
    workers: PositiveInt = 1
    launcher: LauncherName = "auto"
    # Each job's `preset`, and any of its own keys, such as another `data`.
    pretrain: dict[str, Any]
    finetune: dict[str, Any]
    variants: dict[FolderName, Variant] = Field(min_length=1)
    # By default all the variants.
    only: list[FolderName] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unknown := [name for name in self.only if name not in self.variants]:
            raise ValueError(f"only: {unknown[0]} is not one of {', '.join(self.variants)}")
        for name, job in (("pretrain", self.pretrain), ("finetune", self.finetune)):
            if "preset" not in job:
                raise ValueError(f"{name}.preset= is required")
            if taken := {"out", "encoder"}.intersection(job):
                raise ValueError(f"{name}.{min(taken)} is set for each variant: leave it out")
        return self


class Jobs(NamedTuple):
    pretrain: PretrainConfig
    finetune: FinetuneConfig


def ablate(config: AblationConfig) -> dict[str, Any]:
    folder = RunFolder(storage.absolute(config.out))
    # Every variant is checked before the first one runs.
    plans = {name: variant_jobs(config, name, folder) for name in config.only or config.variants}
    refuse_others_folder(folder, "ablate")
    with ExitStack() as stack:
        stack.enter_context(exclusive(folder))
        first = next(iter(plans.values()))
        data = []
        for name, job in zip(Jobs._fields, first, strict=True):
            own = {key: getattr(job, key) for key in ("data", "shard", "workers", "launcher")}
            inputs = first.pretrain.model_copy(update=own | {"out": folder.path("data", name)})
            data.append(stack.enter_context(open_series(inputs))[0].data)
        rows: dict[str, dict[str, float]] = {}
        for name, jobs in plans.items():
            say(f"\n{name} ({len(rows) + 1} of {len(plans)})")
            rows[name] = _run(jobs, *data)
            table = _write_table(rows, folder)
        say(f"\n{table}")
        return write_result(folder, "ablate", {"variants": rows})


def ablate_command(preset: str, overrides: list[str]) -> None:
    refuse_other_commands_preset(preset, "ablate")
    ablate(resolve_config(AblationConfig, preset, overrides, {"out": "runs/ablations"}))


def variant_jobs(config: AblationConfig, name: str, folder: RunFolder) -> Jobs:
    variant = config.variants[name]

    def arguments(stage: str, keys: Mapping[str, Any]) -> tuple[str, list[str]]:
        shared = config.model_dump(include={"data", "workers", "launcher"})
        own = {"out": folder.path("variants", name, stage), "tracking": {"name": f"{name}-{stage}"}}
        given = {key: value for key, value in keys.items() if key != "preset"}
        return str(keys["preset"]), [*_dotted(own), *_dotted(shared | given)]

    try:
        preset, keys = arguments("pretrain", config.pretrain)
        changes = _dotted(variant.model_dump(exclude={"pretrained"}))
        pretrain = resolve_config(PretrainConfig, preset, [*keys, *changes])
        preset, keys = arguments("finetune", config.finetune)
        encoder = RunFolder(pretrain.out).model
        finetune = resolve_config(FinetuneConfig, preset, [*keys, f"encoder={encoder}"])
        model = adjusted(pretrain.model, finetune.model)
    except UserError as error:
        raise UserError(f"variant {name}: {error}") from None
    if not variant.pretrained:
        finetune = finetune.model_copy(update={"encoder": FROM_SCRATCH, "model": model})
    return Jobs(pretrain, finetune)


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, dict) and key != "data":
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value)}"


def _run(jobs: Jobs, pretraining_data: Any, finetuning_data: Any) -> dict[str, float]:
    row: dict[str, float] = {}
    if jobs.finetune.encoder != FROM_SCRATCH:
        result = run_training(jobs.pretrain.model_copy(update={"data": pretraining_data}))
        row |= {name: result[name] for name in _PRETRAINING_COLUMNS if name in result}
    result = run_finetuning(jobs.finetune.model_copy(update={"data": finetuning_data}))
    names = (name + suffix for name in _SCORE_COLUMNS for suffix in ("", "_std"))
    return row | {name: result[name] for name in names if name in result}


def _write_table(rows: Mapping[str, Mapping[str, float]], folder: RunFolder) -> str:
    """Write `table.csv` and `table.md`. Returns the latter."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    header = ["variant", *columns]
    cells: list[list[str | float]] = [
        [name, *(round(row[column], 3) if column in row else "" for column in columns)]
        for name, row in rows.items()
    ]
    write_csv(header, cells, folder.path("table.csv"))
    lines: list[Row] = [header, ["---"] * len(header), *cells]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    storage.write_bytes(folder.path("table.md"), table.encode())
    return table
