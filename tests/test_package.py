import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from npe2 import PluginManifest

import napari_nlbayes as nlb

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


def test_the_widgets_load_without_torch():
    code = (
        "import sys, napari_nlbayes.plugin.denoise_widget, napari_nlbayes.plugin.train_widget\n"
        "import napari_nlbayes.plugin.fibre_widget, napari_nlbayes.plugin.batch_widget\n"
        "print('torch' in sys.modules or 'napari_nlbayes.jit' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "False\n", run.stderr


def test_the_reference_s_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, {})
    assert capsys.readouterr().out.startswith("(4, 96, 96) ")
