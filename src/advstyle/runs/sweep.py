"""`sweep.json`: the rows of a sweep, and the directory of each of their runs."""

import hashlib
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from advstyle.errors import InputError
from advstyle.runs import formats
from advstyle.runs.migrations import migrate_sweep

SWEEP = "sweep.json"
FEATURES = "features.json"
SUITE = "suite.json"
SINGLE_SOURCE, LEAVE_ONE_OUT = PROTOCOLS = ("single-source", "leave-one-out")
BASELINE, CONTROL = ROLES = ("baseline", "control")
COMPARE = "compare"
REPRODUCE = "reproduce"
COMPARE_TITLE = "Does it help?"
DEFAULT_ROLES = {"plain": BASELINE, "none": BASELINE, "strong": CONTROL}
"""The role of a row with one of these names, unless its study declares one."""


@dataclass
class SweepRow:
    """One row of the table. Rows are compared with those of the same protocol and group."""

    name: str
    settings: dict[str, Any]
    protocol: str = SINGLE_SOURCE
    group: str = ""
    x: float | None = None  # its position on the sweep's `axis`
    published: dict[str, float | str] = field(default_factory=dict)  # by column heading
    departures: dict[str, list[Any]] = field(default_factory=dict)  # setting: [the study's value, the one used]
    role: str = ""  # the baseline that others are compared with, the augmentation control, or neither
    weights_sha256: str | None = None  # of starting weights from a local file


@dataclass(frozen=True)
class Trial:
    """One run. `column` names its source or sources, or under leave-one-out the domain left out."""

    row: str
    column: str
    seed: int

    @property
    def directory(self) -> str:
        """Relative to the sweep's directory."""
        return f"{_to_directory_name(self.row)}/{_to_directory_name(self.column)}/seed{self.seed}"


@dataclass
class Sweep:
    title: str
    data: dict[str, Any]  # name, fingerprint
    settings: dict[str, Any]  # what the rows start from
    rows: list[SweepRow]
    trials: list[Trial]
    about: str = ""
    notes: list[str] = field(default_factory=list)
    published_on: str = ""  # the data behind the published figures
    axis: str = ""
    failures: dict[str, str] = field(default_factory=dict)  # by run directory
    command: str = COMPARE  # the command that planned the sweep: COMPARE or REPRODUCE


def write_sweep(directory: Path, sweep: Sweep) -> None:
    """Write the `sweep.json` of a sweep directory."""
    record = {"cells" if key == "trials" else key: value for key, value in asdict(sweep).items()}
    formats.write_record(directory / SWEEP, record)


def read_sweep(directory: Path) -> Sweep:
    """Read the `sweep.json` of a sweep directory. Raises `InputError` if it is absent or invalid."""
    record = formats.read_record(directory / SWEEP, frozenset({"rows", "cells"}), migrate_sweep)
    del record["format_version"]
    try:
        rows = [SweepRow(**row) for row in record.pop("rows")]
        trials = [Trial(trial["row"], trial["column"], int(trial["seed"])) for trial in record.pop("cells")]
        return Sweep(rows=rows, trials=trials, **record)
    except (TypeError, KeyError, ValueError) as error:
        raise InputError(f"{directory / SWEEP} is damaged: {error}.") from None


def remove_seed(settings: dict[str, Any]) -> dict[str, Any]:
    """Return stored `settings` without `seed`, which differs between the runs of a row."""
    return {name: value for name, value in settings.items() if name != "seed"}


def _to_directory_name(name: str) -> str:
    """Return a name that every file system accepts. A name that had to change gets a hash, to stay unique."""
    safe = re.sub(r"[^\w+=.-]+", "-", name)[:50].strip(".-")
    return safe if safe == name else f"{safe or 'x'}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
