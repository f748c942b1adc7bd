"""A package that has no wheel for a system is not asked for there."""

from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize(
    ("system", "machine", "python", "left_out"),
    [
        ("linux", "x86_64", "3.11", set()),
        ("darwin", "arm64", "3.13", set()),
        ("win32", "AMD64", "3.13", set()),
        ("linux", "aarch64", "3.13", {"startinpy"}),
        ("win32", "AMD64", "3.14", {"pylibczirw"}),
        ("linux", "x86_64", "3.15", {"pylibczirw", "startinpy"}),
        ("darwin", "x86_64", "3.11", {"pylibczirw", "startinpy"}),
        ("win32", "ARM64", "3.12", {"pylibczirw", "startinpy"}),
    ],
)
def test_what_each_system_goes_without(system, machine, python, left_out):
    place = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    base = [Requirement(line) for line in requires("napari-nlbayes") if "extra ==" not in line]
    assert {r.name.lower() for r in base if r.marker and not r.marker.evaluate(place)} == left_out
