"""Taking back a review's decisions, the latest first."""

from collections.abc import Iterator
from contextlib import contextmanager

_Place = tuple[int, int]


class History:
    """Keeps only what each step changed, so that another window's decisions are not taken back."""

    def __init__(self, decisions: dict[_Place, str]) -> None:
        self._decisions, self._steps = decisions, list[dict[_Place, str | None]]()

    @property
    def can_undo(self) -> bool:
        return bool(self._steps)

    @contextmanager
    def step(self) -> Iterator[None]:
        before = dict(self._decisions)
        yield
        if changed := before.items() ^ self._decisions.items():
            self._steps.append({place: before.get(place) for place, _ in changed})

    def undo(self) -> None:
        for place, decision in self._steps.pop().items():
            self._decisions.pop(place, None)
            if decision:
                self._decisions[place] = decision
