"""What became of each image of a batch."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from napari_nlbayes.core.records import Record
from napari_nlbayes.denoising.run.verdict import FINE
from napari_nlbayes.errors import InputError
from napari_nlbayes.runs.files import Files

DENOISED, DONE_BEFORE, FAILED, SKIPPED = "denoised", "done before", "failed", "skipped"
COLUMNS = ["image", "status", "result", "seconds", "details", "verdict"]


@dataclass(frozen=True)
class Outcome:
    """`details` are the notes on a result, or why there is none.

    `channels` names each entry of the record's noise, and `thumbnails` shows it before and after.
    """

    image: str
    status: str
    result: Path | None = None
    details: tuple[str, ...] = ()
    seconds: float = 0.0
    record: Record = field(default_factory=dict, repr=False)
    channels: tuple[str, ...] = ()
    thumbnails: tuple[tuple[bytes, bytes], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "image", storable(self.image))
        object.__setattr__(self, "details", tuple(map(storable, self.details)))

    @property
    def verdict(self) -> str:
        return self.record.get("verdict") or ""

    @property
    def is_doubtful(self) -> bool:
        return self.verdict not in ("", FINE)

    @property
    def explanation(self) -> str:
        text = " ".join(self.details)
        name = self.image.rpartition("/")[2]
        return self.image + (text.removeprefix(name) if text.startswith(name) else f": {text}")


def as_table(outcomes: Sequence[Outcome]) -> Any:
    import pandas as pd

    rows = [
        (
            o.image,
            o.status,
            storable(o.result.name) if o.result else "",
            round(o.seconds, 1),
            " ".join(o.details),
            o.verdict,
        )
        for o in outcomes
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def check_summary(path: Path, files: Files) -> None:
    """Refuse a name for the table that is taken, unless by the table of an earlier run."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"The summary {path.name} must end in .csv.")
    if path.exists() and not is_summary(path):
        files.check_free(path)


def is_summary(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.readline(200).startswith(",".join(COLUMNS[:4]).encode())
    return False


def totals(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    text = ", ".join(f"{counts[status]} {status}" for status in (DENOISED, DONE_BEFORE, FAILED))
    skipped = (
        f" {counts[SKIPPED]} skipped, each for a reason in the table." if counts[SKIPPED] else ""
    )
    doubtful = sum(outcome.is_doubtful for outcome in outcomes)
    return f"{text}.{skipped}" + (
        f" The check found trouble in {doubtful}. Look at those first." if doubtful else ""
    )


def storable(name: str) -> str:
    """A file's name may hold bytes that are no text, which no table could store."""
    return name.encode(errors="replace").decode()
