"""Copy the manifest into the package, where npe2 looks for it.

Unlike force-include or a link, a copy also works for editable installs and on Windows.
"""

import shutil
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CopyManifest(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        shutil.copyfile(root / "napari.yaml", root / "src" / "napari_nlbayes" / "napari.yaml")
