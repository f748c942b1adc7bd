"""The `nlbayes` command."""

from napari_nlbayes.cli.commands import main

__all__ = ["main"]
