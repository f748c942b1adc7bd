"""A batch's report: one HTML file that needs no network, with the doubtful images first."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from html import escape, unescape
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

from napari_nlbayes import __version__
from napari_nlbayes.core.storage import atomic_file
from napari_nlbayes.denoising.run.verdict import FINE, VERDICTS
from napari_nlbayes.io.tables import rounded
from napari_nlbayes.runs.denoise.targets import REPORT, is_one_file
from napari_nlbayes.runs.outcomes import FAILED, SKIPPED, Outcome, totals

_START = '<!DOCTYPE html>\n<html lang="en" data-made-by="napari-nlbayes">\n'
_SECTION = re.compile(
    r'<section data-result="(?P<result>[^"]+)" data-urgency="(?P<urgency>\d+)".*?</section>\n',
    re.DOTALL,
)
_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>Denoising report</title>
<style>
  :root { color-scheme: light dark; font: 15px/1.4 sans-serif }
  body { max-width: 62em; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
  section { border-left: 5px solid #4daf7c; margin: 1.5em 0; padding-left: 1em }
  section.doubtful { border-color: #e8833a }
  section.failed { border-color: #d9443a }
  h2 { font-size: 1.15em; margin: 0 }
  td, th { padding: 2px 10px 2px 0; text-align: left; vertical-align: top }
  img { width: 200px; height: 200px; object-fit: contain; image-rendering: pixelated }
</style>
<h1>Denoising report</h1>
"""


def report_path(output: Path) -> Path | None:
    """Name the report of a folder of results. It replaces only an earlier report."""
    if is_one_file(output) or not output.is_dir():
        return None
    paths = (output / (REPORT if n == 1 else f"report_{n}.html") for n in count(1))
    return next(path for path in paths if not path.exists() or is_report(path))


def write_report(path: Path, outcomes: Sequence[Outcome], is_complete: bool) -> None:
    made = f"napari-nlbayes {__version__}, {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}."
    lines = [totals(outcomes), made]
    if not is_complete:
        lines.insert(0, "This batch was stopped before its end. Run it again to finish it.")
    ranked = [(_urgency(x), _section(x, path.parent)) for x in outcomes if x.status != SKIPPED]
    skipped = [_paragraph(own.explanation) for own in outcomes if own.status == SKIPPED]
    if skipped:
        ranked.append((-1, f"<h3>Skipped files</h3>\n{''.join(skipped)}"))
    if earlier := _other_results(path, outcomes):
        lines.append(f"The {len(earlier)} other results in this folder are from earlier runs.")
    sections = (text for _, text in sorted(ranked + earlier, key=lambda own: -own[0]))
    with atomic_file(path) as file:
        for text in (_START, _HEAD, *map(_paragraph, lines), *sections, "</html>\n"):
            # A file's name may hold bytes that are no text.
            file.write(text.encode(errors="replace"))


def _other_results(path: Path, outcomes: Sequence[Outcome]) -> list[tuple[int, str]]:
    """Keep the last report's sections on results that are still there, and not of this run."""
    page, own = path.read_text("utf-8") if path.exists() else "", {o.result for o in outcomes}
    return [
        (int(found["urgency"]), found[0])
        for found in _SECTION.finditer(page)
        if (result := path.parent / unescape(found["result"])) not in own and result.exists()
    ]


def is_report(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_START)) == _START.encode()
    return False


def _urgency(outcome: Outcome) -> int:
    return len(VERDICTS) if outcome.status == FAILED else VERDICTS.index(outcome.verdict or FINE)


def _section(outcome: Outcome, folder: Path) -> str:
    kind, advice = "fine", "Fine. There is nothing to do."
    if outcome.status == FAILED:
        kind, advice = "failed", "Failed. It has no result until you mend the cause."
    elif outcome.is_doubtful:
        kind, advice = "doubtful", f"{outcome.verdict.capitalize()}. Look at it before you use it."
    lines = [advice, *outcome.details]
    result = outcome.result.relative_to(folder).as_posix() if outcome.result else ""
    lines += [f"Result: {result} ({outcome.status})."] if result else []
    record = outcome.record
    entries = outcome.channels, record.get("noise", ()), record.get("checks", ())
    rows = "".join(_channel_row(*own) for own in zip_longest(*entries, outcome.thumbnails))
    noise = "Entered noise" if record.get("noise_source") == "given" else "Noise fit"
    heading = f"<tr><th>Channel<th>Verdict<th>{noise}<th>Raw<th>Denoised\n"
    return (
        f'<section data-result="{escape(result)}" data-urgency="{_urgency(outcome)}" '
        f'class="{kind}">\n<h2>{escape(outcome.image)}</h2>\n'
        + "".join(map(_paragraph, lines))
        + (f"<table>\n{heading}{rows}</table>\n" if rows else "")
        + "</section>\n"
    )


def _channel_row(name: Any, noise: Any, check: Any, pictures: Any) -> str:
    fit = "none"
    if noise:
        figures = (rounded(noise[key]) for key in ("gain", "offset", "read_noise"))
        fit = "gain {}<br>dark level {}<br>dark SD {}".format(*figures)
    images = "".join(
        f'<td><img alt="{role}" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'
        for role, jpeg in zip(("raw", "denoised"), pictures or (), strict=False)
    )
    verdict = check["verdict"] if check else "left as it is"
    return f"<tr><td>{escape(name)}<td>{escape(verdict)}<td>{fit}{images}\n"


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>\n"
