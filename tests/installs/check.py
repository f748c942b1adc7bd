"""Install each kind of package in turn beside napari, and run both jobs with it.

This changes the environment that runs it, which must have napari but not our package.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from importlib.metadata import distribution, distributions, version
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
NAME = "napari-nlbayes"
# A common neighbour, whose files OpenCV's other builds overwrite.
NEIGHBOUR = "opencv-python"


def python(*words, **options):
    subprocess.run([sys.executable, *words], check=True, **options)


def shared_files():
    """Return the files that more than one installed distribution claims, with its claimants."""
    owners = defaultdict(set)
    for owner in distributions():
        name = owner.name  # Each use parses the metadata again.
        for file in owner.files:
            owners[os.path.normpath(file.locate())].add(name)
    return {(path, *sorted(names)) for path, names in owners.items() if len(names) > 1}


def our_files():
    """Return the hash of each file that we install, leaving out pip's notes on its source."""
    files = distribution(NAME).files
    return {str(f): f.hash.value for f in files if f.hash and f.name != "direct_url.json"}


def as_repository(folder):
    """Commit the tracked files afresh, as pip's way of cloning hangs on a shallow checkout."""
    subprocess.run(["git", "checkout-index", "--all", f"--prefix={folder}/"], cwd=ROOT, check=True)
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Trial"]):
        subprocess.run([*git, *words], cwd=folder, check=True)
    return f"git+{folder.as_uri()}"


def check(folder):
    python("-m", "build", "-q", "-o", folder, ROOT)
    (wheel,), (sdist,) = (folder.glob(pattern) for pattern in ("*.whl", "*.tar.gz"))
    python("-m", "pip", "install", "-q", NEIGHBOUR)
    napari, shared, contents = version("napari"), shared_files(), []
    git = as_repository(folder / "repository")
    # The first demo runs without the extra, which shows that neither job needs it.
    for requirement in (wheel, f"{sdist}[video]", git):
        print(f"Installing {requirement}", flush=True)
        python("-m", "pip", "install", "-q", requirement)
        assert version("napari") == napari
        overwritten = shared_files() - shared
        assert not overwritten, sorted(overwritten)[:10]
        contents.append(our_files())
        assert contents[-1] == contents[0], dict(contents[-1].items() ^ contents[0].items()).keys()
        python("-m", "pip", "check")
        subprocess.run([Path(sysconfig.get_path("scripts"), "nlbayes"), "--version"], check=True)
        python("-P", HERE / "offline_demo.py", cwd=folder, timeout=900)
        python("-m", "pip", "uninstall", "-q", "-y", NAME)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary))
