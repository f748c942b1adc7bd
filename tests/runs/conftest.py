"""The batch tests run under Windows' rule: what is open cannot be renamed or deleted."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from napari_nlbayes.core import files


@pytest.fixture(autouse=True)
def in_excel(monkeypatch):
    """Add a path to this set to have it open in another program."""
    held = set()

    def under_the_rule(call, paths):
        def guarded(*arguments, **options):
            ours = [] if options.get("dir_fd") else psutil.Process().open_files()
            busy = [*(Path(file.path) for file in ours), *(path.resolve() for path in held)]
            for path in (Path(os.path.realpath(own)) for own in arguments[:paths]):
                if any(file.is_relative_to(path) for file in busy):
                    raise PermissionError(13, "Access is denied", str(path))
            return call(*arguments, **options)

        return guarded

    for module, name, paths in ((os, "replace", 2), (os, "rename", 2), (os, "unlink", 1)):
        monkeypatch.setattr(module, name, under_the_rule(getattr(module, name), paths))
    if sys.platform != "win32":
        monkeypatch.setattr(shutil, "rmtree", under_the_rule(shutil.rmtree, 1))
    monkeypatch.setattr(files, "_PAUSES", (0, 0.01))
    return held
