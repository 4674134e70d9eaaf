"""What a sharding job tells its user about the input that did not become samples."""

import json
from collections import Counter
from typing import IO, Literal, NamedTuple

Kind = Literal["unreadable", "missing", "unlisted", "repeated", "overlap", "small"]

_SUMMARIES: dict[Kind, str] = {
    "unreadable": "files that could not be read",
    "missing": "files that a split list names but that do not exist",
    "unlisted": "files left out because no split list names them",
    "repeated": "repeats within a split list, each used once",
    "overlap": "files listed in more than one split, which inflates held-out scores",
    "small": "clouds left out for having fewer than min_points",
}


class Finding(NamedTuple):
    kind: Kind
    file: str
    reason: str


class Report:
    """Findings go to `spool` as JSON lines. Only their counts stay in memory."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.spool = spool
        self._counts: Counter[Kind] = Counter()
        self._first: dict[Kind, Finding] = {}
        self._notes: list[str] = []

    def add(self, finding: Finding) -> None:
        self.spool.write(json.dumps(finding._asdict()).encode() + b"\n")
        self._counts[finding.kind] += 1
        self._first.setdefault(finding.kind, finding)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def summary(self, kind: Kind) -> str:
        first = self._first[kind]
        return f"{_SUMMARIES[kind]}: {self._counts[kind]:,}, such as {first.file} ({first.reason})"

    def notes(self) -> list[str]:
        return [*self._notes, *(self.summary(kind) for kind in _SUMMARIES if kind in self._first)]
