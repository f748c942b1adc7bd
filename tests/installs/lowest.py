"""Install the given requirements, with each of our dependencies at exactly its lower bound."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PYPROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"


def pinned(requirement):
    bounds = [part.version for part in requirement.specifier if part.operator == ">="]
    assert len(bounds) == 1, f"{requirement} needs one lower bound"
    marker = f"; {requirement.marker}" if requirement.marker else ""
    return f"{requirement.name}=={bounds[0]}{marker}"


def main():
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    declared = map(Requirement, project["dependencies"] + project["optional-dependencies"]["video"])
    pins = {requirement.name: pinned(requirement) for requirement in declared}
    if os.environ.get("NLBAYES_TORCH_FOLDER"):
        print(f"Not testing {pins.pop('torch')}, as NLBAYES_TORCH_FOLDER gives a torch.")
    install = [sys.executable, "-m", "pip", "install", "-q"]
    subprocess.run([*install, *sys.argv[1:], *pins.values()], check=True)


if __name__ == "__main__":
    main()
