"""Pretrain and finetune each variant, and put the scores in one table."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PositiveInt, StringConstraints, model_validator

from strumamba_dist.cluster.launchers import LauncherName
from strumamba_dist.common import storage
from strumamba_dist.common.console import say
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.presets import layered, merged_keys, read_preset
from strumamba_dist.common.settings import Settings, validated
from strumamba_dist.common.tables import Cells, write_csv
from strumamba_dist.jobs.config import JobConfig, job_config
from strumamba_dist.jobs.initial_encoder import adjusted
from strumamba_dist.jobs.training import open_series, train
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.lock import exclusive
from strumamba_dist.tasks.settings import FROM_SCRATCH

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
    out: str = Field("runs/ablations", min_length=1)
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
    pretrain: JobConfig
    finetune: JobConfig


def ablate(config: AblationConfig) -> dict[str, Any]:
    folder = RunFolder(storage.absolute(config.out))
    # Every variant is checked before the first one runs.
    variants = {name: variant_jobs(config, name, folder) for name in config.only or config.variants}
    folder.refuse_others("ablate")
    with ExitStack() as stack:
        stack.enter_context(exclusive(folder))
        first = next(iter(variants.values()))
        data = []
        for name, job in zip(Jobs._fields, first, strict=True):
            own = {key: getattr(job, key) for key in ("data", "shard", "workers", "launcher")}
            inputs = first.pretrain.changed(**own, out=folder.path("data", name))
            data.append(stack.enter_context(open_series(inputs))[0].config.data)
        rows: dict[str, dict[str, float]] = {}
        for name, jobs in variants.items():
            say(f"\n{name} ({len(rows) + 1} of {len(variants)})")
            rows[name] = _run(jobs, *data)
            table = _write_table(rows, folder)
        say(f"\n{table}")
        return folder.write_result({"job": "ablate", "variants": rows})


def ablation_config(preset: str, given: dict[str, Any]) -> AblationConfig:
    return validated(AblationConfig, layered(read_preset(preset, "ablate"), given))


def variant_jobs(config: AblationConfig, name: str, folder: RunFolder) -> Jobs:
    variant = config.variants[name]
    shared = config.model_dump(include={"data", "workers", "launcher"})

    def job(command: str, changes: dict[str, Any]) -> JobConfig:
        out = folder.path("variants", name, command)
        own = shared | {"out": out, "tracking": {"name": f"{name}-{command}"}}
        keys = merged_keys(merged_keys(own, getattr(config, command)), changes)
        return job_config(command, str(keys.pop("preset")), keys)

    try:
        pretrain = job("pretrain", variant.model_dump(exclude={"pretrained"}))
        finetune = job("finetune", {"encoder": RunFolder(pretrain.out).model})
        model = adjusted(pretrain.task.model, finetune.task.model)
    except UserError as error:
        raise UserError(f"variant {name}: {error}") from None
    if not variant.pretrained:
        finetune = finetune.changed(encoder=FROM_SCRATCH, model=model)
    return Jobs(pretrain, finetune)


def _run(jobs: Jobs, pretraining_data: Any, finetuning_data: Any) -> dict[str, float]:
    row: dict[str, float] = {}
    if jobs.finetune.task.initial_encoder:
        result = train(jobs.pretrain.changed(data=pretraining_data))
        row |= {name: result[name] for name in _PRETRAINING_COLUMNS if name in result}
    result = train(jobs.finetune.changed(data=finetuning_data))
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
    lines: list[Cells] = [header, ["---"] * len(header), *cells]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    storage.write_bytes(folder.path("table.md"), table.encode())
    return table
