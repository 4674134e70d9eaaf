"""The `strumamba` command. Each subcommand imports its job when called, so `--help` is quick."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from strumamba_dist.common import UI_PORT
from strumamba_dist.common.errors import UserError, redact

app = typer.Typer(
    help="Distributed pretraining of the StruMamba3D encoder on point clouds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Preset = Annotated[str, typer.Argument(help="A preset's name, or the path of a YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="key=value", help="Settings.")]
Show = Annotated[bool, typer.Option("--show", help="Print every key and its value, and stop.")]
Model = Annotated[
    str,
    typer.Argument(
        help="A model's or a job's folder, a URL, models:/NAME/VERSION or models:/NAME@ALIAS."
    ),
]
Inputs = Annotated[
    list[str],
    typer.Argument(metavar="PATH... [key=value]...", help="Files, folders or shard sets."),
]


def _command(*examples: str) -> Callable:
    return app.command(
        epilog="\n\n".join(f"strumamba {example}" for example in examples),
        # `--steps 5` then reaches the settings' parser, which says how to write it.
        context_settings={"ignore_unknown_options": True},
    )


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("strumamba-dist"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@_command(
    "shard my-scans/ shards/mine", "shard survey/ s3://bucket/survey tile_points=8192 up_axis=y"
)
def shard(source: str, destination: str, overrides: Overrides = None) -> None:
    """Turn point files or a data set into WebDataset shards."""
    from strumamba_dist.cli.overrides import settings_from
    from strumamba_dist.cli.printing import say_shard_set
    from strumamba_dist.jobs import shard as job

    say_shard_set(job.shard(source, destination, settings_from(job.ShardConfig, overrides)))


@_command(
    "pretrain quickstart",
    "pretrain tiny data=my-scans/ out=runs/mine steps=500",
    "pretrain base data=shards/mine workers=8 zero=2",
)
def pretrain(preset: Preset, overrides: Overrides = None, show: Show = False) -> None:
    """Pretrain an encoder and register it. The same command resumes."""
    _train("pretrain", preset, overrides, show)


@_command(
    "finetune classify-tiny encoder=runs/mine data=my-class-folders/ validation=0.2",
    "finetune shapenetpart encoder=models:/encoder/1 data=shards/parts",
)
def finetune(preset: Preset, overrides: Overrides = None, show: Show = False) -> None:
    """Train a classifier or a part segmenter from encoder=MODEL. The same command resumes."""
    _train("finetune", preset, overrides, show)


@_command("probe runs/mine data=my-class-folders/ validation=0.2")
def probe(model: Model, overrides: Overrides = None) -> None:
    """Score a linear SVM on an encoder's frozen embeddings of data=PATH."""
    from strumamba_dist.cli.overrides import settings_from
    from strumamba_dist.jobs import evaluate as job

    job.probe(model, settings_from(job.ProbeJobConfig, overrides))


@_command("evaluate runs/classes data=shards/labelled split=test")
def evaluate(model: Model, overrides: Overrides = None) -> None:
    """Score a finetuned model on data=PATH."""
    from strumamba_dist.cli.overrides import settings_from
    from strumamba_dist.jobs import evaluate as job

    job.evaluate(model, settings_from(job.EvaluateConfig, overrides))


@app.command()
def embed(
    model: Model,
    inputs: Inputs,
    output: Annotated[str, typer.Option("--output", "-o", help="An .npz file.")],
) -> None:
    """Write one vector for each cloud, as the arrays `keys` and `embeddings`."""
    from strumamba_dist.cli.overrides import paths_and_settings
    from strumamba_dist.jobs import embed as job

    paths, config = paths_and_settings(job.EmbedConfig, inputs)
    job.embed(model, paths, output, config)


@app.command()
def predict(
    model: Model,
    inputs: Inputs,
    output: Annotated[
        str, typer.Option("--output", "-o", help="A .csv, .json, .npz or .ply file, or FOLDER/.")
    ],
) -> None:
    """Write each cloud's class, or each point's part."""
    from strumamba_dist.cli.overrides import paths_and_settings
    from strumamba_dist.jobs import predict as job

    paths, config = paths_and_settings(job.PredictConfig, inputs)
    job.predict(model, paths, output, config)


@_command("ablate token-orders data=shards/labelled")
def ablate(preset: Preset, overrides: Overrides = None) -> None:
    """Pretrain and finetune a set of variants into one table. The same command resumes."""
    from strumamba_dist.cli.overrides import job_fields, parse_overrides
    from strumamba_dist.common.settings import dotted_fields
    from strumamba_dist.experiments import ablate as experiment

    fields = dotted_fields(experiment.AblationConfig)
    fields |= job_fields("pretrain", "pretrain.") | job_fields("finetune", "finetune.")
    experiment.ablate(experiment.ablation_config(preset, parse_overrides(overrides, fields)))


@app.command()
def inspect(
    path: str,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    picture: Annotated[str | None, typer.Option(help="Save a PNG of samples here.")] = None,
) -> None:
    """Summarise and verify a point file, shards, a checkpoint or a model."""
    from strumamba_dist.cli.printing import say_inspected
    from strumamba_dist.jobs import inspect as job

    facts = job.inspect(path, picture)
    if as_json:
        return print(json.dumps(facts))
    say_inspected(path, facts)
    if picture:
        print(redact(f"Saved a picture as {picture}"))


@app.command()
def bench(
    suites: Annotated[list[str] | None, typer.Argument(metavar="[SUITE]... [key=value]...")] = None,
) -> None:
    """Check, then time, each op and each whole job beside its baseline."""
    from strumamba_dist.cli.overrides import settings_from
    from strumamba_dist.experiments import bench as experiment

    config = settings_from(experiment.BenchConfig, [word for word in suites or () if "=" in word])
    experiment.bench([word for word in suites or () if "=" not in word], config)


@_command("scaling out=runs/scaling")
def scaling(overrides: Overrides = None) -> None:
    """Run the long-sequence and worker-count experiments. The same command resumes."""
    from strumamba_dist.cli.overrides import settings_from
    from strumamba_dist.experiments import scaling as experiment

    experiment.scaling(settings_from(experiment.ScalingConfig, overrides))


@_command("doctor data=s3://bucket/shards out=s3://bucket/run")
def doctor(overrides: Overrides = None) -> None:
    """Check versions, devices, kernels, storage and tracking, on every node."""
    from strumamba_dist.cli.overrides import settings_from
    from strumamba_dist.cli.printing import say_checks
    from strumamba_dist.jobs import doctor as job

    say_checks(job.doctor(settings_from(job.DoctorConfig, overrides)))


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = UI_PORT) -> None:
    """Serve MLflow's pages for the runs and models of this folder, on this machine alone."""
    from strumamba_dist.cli.ui import serve_pages

    serve_pages(port)


def _train(command: str, preset: str, overrides: list[str] | None, show: bool) -> None:
    from strumamba_dist.cli.overrides import job_from
    from strumamba_dist.cli.printing import show_settings
    from strumamba_dist.jobs.training import train

    (show_settings if show else train)(job_from(command, preset, overrides))


def run(command: str | None = None) -> None:
    """Run the command line; `command` fixes the subcommand, for the scripts in launch/."""
    arguments = [command, *sys.argv[1:]] if command else sys.argv[1:]
    atexit.register(gc.freeze)  # or Python searches every library for garbage as it exits
    # By default idle OpenMP threads spin for milliseconds, which cripples a job on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        app(args=arguments, prog_name="strumamba")
    except (UserError, OSError) as error:
        sys.exit(f"error: {redact(str(error))}")
