"""Results as the commands print them."""

from typing import TYPE_CHECKING, Any

import yaml

from strumamba_dist.common.console import printable, say
from strumamba_dist.common.errors import UserError, redact
from strumamba_dist.common.presets import ALTERNATIVES
from strumamba_dist.data.sharding.shard_set import ShardSet, is_shard_set
from strumamba_dist.jobs.inspect import describe_shard_set

if TYPE_CHECKING:
    from strumamba_dist.jobs.config import JobConfig
    from strumamba_dist.jobs.doctor import CheckResult

_NAMES_SHOWN = 8


def show_settings(config: "JobConfig") -> None:
    """Every key with its value, in a form that is itself a preset."""
    values = config.flat()
    if config.task.initial_encoder:  # the rest come from the encoder
        values["model"] = config.task.model.model_dump(exclude_unset=True)
    shown = {k: value for k, value in values.items() if value is not None or k not in ALTERNATIVES}
    print(redact(yaml.safe_dump(shown, sort_keys=False)), end="")


def say_checks(nodes: dict[str, dict[str, "CheckResult"]]) -> None:
    """Raises if any failed."""
    for name, results in nodes.items():
        say(name)
        for check, (status, text) in results.items():
            say(f"  {status:<8}{check:<12}" + text.replace("\n", "\n" + " " * 22))
    statuses = [result.status for results in nodes.values() for result in results.values()]
    if failed := statuses.count("FAILED"):
        raise UserError(f"{failed} of {len(statuses)} checks failed")
    say(f"{statuses.count('ok')} checks passed, {statuses.count('not run')} not run")


def say_inspected(path: str, facts: dict[str, Any]) -> None:
    if not is_shard_set(path):
        return say_facts(path, facts)
    say_shard_set(ShardSet(path))
    say("All checksums match.")


def say_shard_set(shard_set: ShardSet) -> None:
    facts = describe_shard_set(shard_set)
    splits = ", ".join(f"{count:,} {split}" for split, count in shard_set.splits.items())
    say_facts(
        shard_set.url,
        {
            "samples": f"{facts['samples']:,} ({splits})",
            "points": facts["points"],
            "shards": f"{facts['shards']:,} ({facts['bytes'] / 2**20:,.1f} MiB)",
            "layout": facts["layout"],
            "labels": _some_names(shard_set.label_names),
            "parts": _some_names(shard_set.part_names),
            "fingerprint": shard_set.fingerprint[:16],
        },
    )
    for remark in shard_set.remarks():
        say(printable(remark))


def say_facts(title: str, facts: dict[str, Any]) -> None:
    say(printable(title))
    width = max(map(len, facts)) + 1
    for key, value in facts.items():
        if value is not None:
            say(printable(f"  {key:<{width}} {f'{value:,}' if type(value) is int else value}"))


def _some_names(names: list[str]) -> str | None:
    more = ", ..." if len(names) > _NAMES_SHOWN else ""
    return f"{len(names)} ({', '.join(names[:_NAMES_SHOWN])}{more})" if names else None
