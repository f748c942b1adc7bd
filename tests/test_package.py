import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import numba
import pytest
from npe2 import PluginManifest
from numba.extending import overload

import napari_nlbayes as nlb
from napari_nlbayes.jobs import Progress

ROOT = Path(__file__).parents[1]


def test_the_installed_manifest_is_the_top_level_one():
    installed = files("napari_nlbayes") / "napari.yaml"
    assert installed.read_bytes() == (ROOT / "napari.yaml").read_bytes()
    widgets = PluginManifest.from_distribution("napari-nlbayes").contributions.widgets
    assert [widget.display_name for widget in widgets] == [
        "Denoise",
        "Train prior",
        "Fibre outliers",
        "Batch",
    ]


@pytest.mark.parametrize("name", nlb.__all__)
def test_each_public_name_is_documented(name):
    assert getattr(nlb, name).__doc__
    assert re.search(rf"\b{name}\b", (ROOT / "docs/reference.md").read_text(encoding="utf-8"))


def slow_imports_after(code):
    slow = "{'torch', 'numba', 'pandas', 'pyqtgraph', 'dask.array'} & set(sys.modules)"
    run = subprocess.run(
        [sys.executable, "-c", f"import sys\n{code}\nprint(*sorted({slow}))"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return set(run.stdout.split())


def test_discovering_the_plugin_imports_nothing_slow():
    code = "import npe2, napari_nlbayes; npe2.PluginManifest.from_distribution('napari-nlbayes')"
    assert not slow_imports_after(code)


def test_the_widgets_import_nothing_slow_that_napari_has_not():
    napari = "import napari.components, napari.layers, napari.qt.threading\n"
    names = ("denoise.widget", "denoise.train_widget", "denoise.batch_widget", "fibres.widget")
    names += ("reader", "writer")
    ours = "".join(f"import napari_nlbayes.plugin.{name}\n" for name in names)
    assert slow_imports_after(napari + ours) == slow_imports_after(napari)
    assert "torch" not in slow_imports_after(napari)


def test_the_fibre_job_runs_while_another_thread_is_importing_torch():
    code = """
import types
sys.modules["torch"] = types.ModuleType("torch")
import napari_nlbayes as nlb
from napari_nlbayes import simulate
video = simulate.bundle_video(160, 3)
assert len(nlb.restore_frames(video.frames, nlb.calibrate_bundle(video.flat), "TYX").objects)
"""
    assert "numba" in slow_imports_after(code)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


SOURCE = ROOT / "src/napari_nlbayes"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): path
    for path in SOURCE.rglob("*.py")
    if path.stem != "__init__"
}
# A part may import those on a lower level only. Any other module is on level 0.
LEVELS = {
    "cli": 5,
    "plugin": 4,
    "arguments": 4,
    "recipes": 3,
    "batch": 2,
    "denoising": 1,
    "fibres": 1,
    "io": 1,
}


def our_imports(module):
    names = [name.removeprefix("napari_nlbayes.") for name in imports_of(MODULES[module])]
    return {own for name in names for own in (name, name.rpartition(".")[0]) if own in MODULES}


def test_imports_point_one_way():
    for module in MODULES:
        own = module.split(".")[0]
        for other in {name.split(".")[0] for name in our_imports(module)} - {own}:
            assert LEVELS.get(other, -1) < LEVELS.get(own, 0), f"{module} imports {other}"
    # This raises CycleError on a cycle.
    assert set(TopologicalSorter({m: our_imports(m) for m in MODULES}).static_order()) == set(
        MODULES
    )


def test_only_the_plugin_knows_of_the_viewer():
    viewer = {"napari", "qtpy", "magicgui", "pyqtgraph"}
    for module, path in MODULES.items():
        used = {name.split(".")[0] for name in imports_of(path)}
        assert module.startswith("plugin.") or not used & viewer, module
        assert not used & {"PyQt6", "PySide6"}, module


def test_the_user_is_told_of_compiling():
    import_module("napari_nlbayes.jit")
    told = []

    def two():
        pass

    @overload(two)
    def while_compiling():
        told.append(Progress("Denoising").activity)
        return lambda: 2

    assert numba.njit(lambda: two())() == 2
    assert told[0].startswith("Compiling")
    assert Progress("Denoising").activity == "Denoising"
