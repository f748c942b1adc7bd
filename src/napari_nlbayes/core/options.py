"""Options, each declared once as a field of a settings class.

A widget's controls, the command's flags, the Python functions' keywords, "Copy as", a run's record
and its identity are all made from these declarations. To add an option, add a field:

    sharpen: bool = option(False, "Sharpen", "Edges get steeper, and noise stronger.")
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self, TypeVar, get_args

from napari_nlbayes.core.files import with_home
from napari_nlbayes.errors import InputError

Values = Mapping[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class OptionError(InputError):
    """An option has a value that it cannot take."""

    def __init__(self, option: "Option", rule: str, value: object, spelling: str = "") -> None:
        self.refusal = option, rule, value
        name = f"{option.label} ({spelling or option.name})"
        super().__init__(f"{name} must be {rule}, not {value!r}.")

    def for_command(self) -> "OptionError":
        return OptionError(*self.refusal, self.refusal[0].flag)


@dataclass(frozen=True)
class Option:
    """What is known of one option. `name` and `kind` are those of its field.

    Attributes
    ----------
    limits, step, unit
        Of a number: its least and greatest value, how far a control moves it, and what it counts.
    choices, allows_others
        The label of each value that is offered, and whether others can be given too.
    unset
        What happens if it is None or empty, in a word or two.
    changes_result
        False if a result that was made with another value of it still counts as done.
    applies
        Given the other options' values, tells whether this one has any effect. A widget may add
        facts to those values, such as "axes". Where a fact is absent, the option must apply.
    flag
        In the command, if not the name with hyphens. A switch's flag turns it from its default.
    """

    default: Any
    label: str
    help: str
    limits: tuple[float, float] | None = None
    step: float = 1
    unit: str = ""
    choices: Mapping[Any, str] | None = None
    allows_others: bool = False
    unset: str = "Automatic"
    changes_result: bool = True
    applies: Callable[[Values], object] = lambda values: True
    flag: str = ""
    is_folder: bool = False
    name: str = ""
    kind: type = object

    def checked(self, value: Any) -> Any:
        """Return the value as a plain one of its kind, or raise an `OptionError`."""
        if value is None and self.default is None:
            return None
        if self.kind is Path:
            return with_home(value) if isinstance(value, str | os.PathLike) else value
        number = {int: Integral, float: Real}.get(self.kind)
        if number and not isinstance(value, number):
            raise OptionError(self, "a whole number" if self.kind is int else "a number", value)
        plain = self.kind(value)
        if self.choices and self.kind is str:
            plain = plain.strip().lower()
        if self.choices and not self.allows_others and plain not in self.choices:
            raise OptionError(self, f"one of {', '.join(map(str, self.choices))}", value)
        if self.limits and not self.limits[0] <= plain <= self.limits[1]:
            low, high = (f"{limit:,}" for limit in self.limits)
            raise OptionError(self, f"from {low} to {high} {self.unit}".strip(), plain)
        return plain

    @property
    def description(self) -> str:
        """The label, the help, the choices and the default, for a terminal or a docstring."""
        sentences = [f"{self.label}{f', in {self.unit}' if self.unit else ''}.", self.help]
        if self.choices:
            sentences.append(f"Choices: {', '.join(map(str, self.choices))}.")
        if self.kind is not bool and (self.default or self.kind is not Path):
            is_unset = self.default in (None, "")
            sentences.append(f"Default: {self.unset.lower() if is_unset else self.default}.")
        return " ".join(sentences)


def option(default: Any, label: str, help: str, **details: Any) -> Any:
    """Declare a field of `Settings`. `details` are any attributes of `Option`."""
    return field(default=default, metadata={"option": Option(default, label, help, **details)})


def seed_option(**details: Any) -> Any:
    help = "The method uses chance. The same number gives the same result."
    return option(0, "Seed", help, limits=(0, 2**63 - 1), **details)


@dataclass(frozen=True)
class Settings:
    """Frozen options, which are checked when they are set.

    A field may be settings itself, whose options then count among these. Any other field that is
    not declared with `option`, such as a noise model, gets no flag or control, and is taken to
    change the result.
    """

    def __post_init__(self) -> None:
        for own in fields(self):
            if "option" in own.metadata:
                value = self.options()[own.name].checked(getattr(self, own.name))
                object.__setattr__(self, own.name, value)

    @classmethod
    @cache
    def options(cls) -> dict[str, Option]:
        found: dict[str, Option] = {}
        for own in fields(cls):
            if inner := cls._inner().get(own.name):
                found |= inner.options()
            elif declared := own.metadata.get("option"):
                kind = declared.kind if declared.kind is not object else _first_type(own.type)
                prefix = "--no-" if declared.default is True else "--"
                flag = declared.flag or prefix + own.name.replace("_", "-")
                found[own.name] = replace(declared, name=own.name, kind=kind, flag=flag)
        return found

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Make settings, and those within them, from the values of any of their fields."""
        for name, inner in cls._inner().items():
            given = {key: values.pop(key) for key in inner._names() if key in values}
            values[name] = inner.of(**given)
        return cls(**values)

    @classmethod
    def _inner(cls) -> "dict[str, type[Settings]]":
        kinds = {own.name: own.type for own in fields(cls) if isinstance(own.type, type)}
        return {name: kind for name, kind in kinds.items() if issubclass(kind, Settings)}

    @classmethod
    def _names(cls) -> list[str]:
        within = (name for inner in cls._inner().values() for name in inner._names())
        return [*(own.name for own in fields(cls)), *within]

    def values(self) -> dict[str, Any]:
        """Return what `of` takes to make these settings."""
        flat: dict[str, Any] = {}
        for own in fields(self):
            value = getattr(self, own.name)
            flat |= value.values() if isinstance(value, Settings) else {own.name: value}
        return flat

    def but(self, **changes: Any) -> Self:
        return self.of(**self.values() | changes)

    def chosen(self) -> dict[str, Any]:
        """Return the values that a call must give to repeat these settings."""
        defaults = {name: own.default for name, own in self.options().items()}
        return {name: v for name, v in self._applying().items() if v != defaults.get(name)}

    def identity(self) -> dict[str, Any]:
        """Return the values that decide the result."""
        ignored = {name for name, own in self.options().items() if not own.changes_result}
        return {name: value for name, value in self._applying().items() if name not in ignored}

    def recorded(self) -> dict[str, Any]:
        """Return the part of the identity that a record can hold. Paths are private."""
        plain = {name for name, own in self.options().items() if own.kind is not Path}
        return {name: value for name, value in self.identity().items() if name in plain}

    def _applying(self) -> dict[str, Any]:
        """Return the values, with the default in place of each that has no effect."""
        values = self.values()
        return values | {
            n: own.default for n, own in self.options().items() if not own.applies(values)
        }


def takes(
    settings: type[Settings], without: Collection[str] = ()
) -> Callable[[_Function], _Function]:
    """Show these options as keywords of a function with `**options`, and in its docstring."""

    def describe(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        text = ""
        for name, own in settings.options().items():
            if name not in (*signature.parameters, *without):
                keyword = inspect.Parameter.KEYWORD_ONLY
                named.append(inspect.Parameter(name, keyword, default=own.default))
                text += f"\n{name}\n{textwrap.indent(textwrap.fill(own.description, 90), '    ')}"
        if text:
            heading = "Other Parameters\n----------------"
            function.__doc__ = f"{inspect.getdoc(function)}\n\n{heading}{text}"
        vars(function)["__signature__"] = signature.replace(parameters=named)
        return function

    return describe


def _first_type(annotation: Any) -> Any:
    """Return int for both `int` and `int | None`."""
    return next(iter(get_args(annotation)), annotation)
