"""A run's summary and its report, which list all the results in their folder."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from napari_nlbayes.core.files import check_closed
from napari_nlbayes.io.tables import Row, cell_text, read_rows, storable, unprotected
from napari_nlbayes.io.views import View, Views
from napari_nlbayes.runs.report import is_report, write_report
from napari_nlbayes.runs.sheets import EARLIER, SHEETS, Sheet


@dataclass(frozen=True)
class Summary:
    """summary.csv and report.html, with a `prefix`. Where a name is taken, it gets a number."""

    folder: Path
    sheet: Sheet
    prefix: str = ""

    @property
    def table(self) -> Path:
        return self._path("summary", ".csv", lambda path: is_summary(path, self.sheet))

    @property
    def report(self) -> Path:
        return self._path("report", ".html", lambda path: is_report(path, self.sheet))

    def check_closed(self) -> None:
        check_closed([self.table, self.report])

    def rows(self) -> list[Row]:
        """Return the stored rows, as text."""
        stored = read_rows(path, self.sheet.headings) if (path := self.table).exists() else None
        rows = ({name.lower(): cell for name, cell in row.items()} for row in stored or ())
        columns = self.sheet.columns
        return [{name: unprotected(row.get(name, "")) for name in columns} for row in rows]

    def write_run(
        self, rows: Sequence[Row], html: Mapping[str, str], keeps_groups: bool, is_complete: bool
    ) -> list[Row]:
        """Store a run's rows before those on other results that are still there, and return all.

        With `keeps_groups`, a row keeps the group that it has in the table, where it can be edited.
        """
        name, result = self.sheet.name, self.sheet.result
        with Views(self.folder).lock():
            stored = self.rows()
            groups = {row[name]: row["group"] for row in stored if keeps_groups and row["group"]}
            rows = [row | {"group": groups.get(row[name], row["group"])} for row in rows]
            if result:
                covered = {"", *(row[result] for row in rows)}
                others = (row for row in stored if row[result] not in covered)
                kept = (row for row in others if (self.folder / row[result]).exists())
                rows += [row | {"status": EARLIER} for row in kept]
            self._write(rows, html, is_complete)
        return rows

    def update(self, result: str, figures: Row) -> None:
        """Bring the row on one result up to date, if there is one."""
        column, texts = str(self.sheet.result), _as_texts(figures)
        blank = {name: "" for name in self.sheet.columns[2:] if name not in (column, "group")}

        def updated(rows: list[Row]) -> list[Row]:
            return [row | blank | texts if row[column] == result else row for row in rows]

        Views(self.folder).tidy()
        # Looking needs no lock, and so no right to write.
        if updated(rows := self.rows()) != rows or not self.report.exists():
            with Views(self.folder).lock():
                self._write(updated(self.rows()), {}, is_complete=True)

    def _write(self, rows: Sequence[Row], html: Mapping[str, str], is_complete: bool) -> None:
        self.check_closed()
        texts = list(map(_as_texts, rows))
        # The report goes first, as it is the table that shows whether both are up to date.
        write_report(self.report, self.sheet, texts, html, is_complete)
        write_rows(self.table, self.sheet, texts)

    def _path(self, word: str, suffix: str, is_ours: Callable[[Path], bool]) -> Path:
        names = (f"{self.prefix}{word}{f'_{n}' if n > 1 else ''}{suffix}" for n in count(1))
        paths = (self.folder / name for name in names)
        return next(path for path in paths if not path.exists() or is_ours(path))


def write_rows(path: Path, sheet: Sheet, rows: Sequence[Row]) -> None:
    """Write a summary table, with any columns that the user has added to it. Hold the lock."""
    table = sheet.table(list(map(_as_texts, rows)))
    Views(path.parent).write({path.name: View([table], [sheet.name])})


def is_summary(path: Path, sheet: Sheet) -> bool:
    with suppress(OSError):
        return path.is_file() and read_rows(path, sheet.headings) is not None
    return False


def is_summary_or_report(path: Path) -> bool:
    is_ours = {".csv": is_summary, ".html": is_report}.get(path.suffix.lower())
    return is_ours is not None and any(is_ours(path, sheet) for sheet in SHEETS)


def _as_texts(row: Row) -> Row:
    return {name: storable(cell_text(value)) for name, value in row.items()}
