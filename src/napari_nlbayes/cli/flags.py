"""From declared options to the command's flags, and from those to settings."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from napari_nlbayes.core.options import OptionError, Settings

S = TypeVar("S", bound=Settings)

_METAVARS: dict[type, str] = {Path: "PATH", str: "TEXT"}


def add_flags(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    for name, option in settings.options().items():
        text = option.description.replace("%", "%%")
        details: dict[str, Any] = {"dest": name, "default": option.default, "help": text}
        if option.kind is not bool:
            is_closed = option.choices and not option.allows_others
            kind: Callable[[str], Any] = str.lower if option.choices else str
            details["type"] = kind if option.kind is str else option.kind
            details["choices"] = list(option.choices or ()) if is_closed else None
            details["metavar"] = _METAVARS.get(option.kind, "N")
        elif option.default is None:
            details["action"] = argparse.BooleanOptionalAction
        elif option.default:
            details |= {"action": "store_false", "help": f"Turns this off: {text}"}
        else:
            details["action"] = "store_true"
        parser.add_argument(option.flag, **details)


def settings_from(arguments: argparse.Namespace, settings: type[S], **others: Any) -> S:
    """`others` are the fields that have no flag of their own."""
    try:
        return settings.of(**{n: getattr(arguments, n) for n in settings.options()}, **others)
    except OptionError as error:
        raise error.for_command() from None
