"""How the window responds: the longest stall in each job, and the preview's delay.

It starts as after an installation, with nothing imported or compiled. It needs a display.

Usage: NLBAYES_DATA=folder python benchmarks/viewer.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRATCH = tempfile.TemporaryDirectory()
os.environ["NUMBA_CACHE_DIR"] = SCRATCH.name

import napari  # noqa: E402
import numpy as np  # noqa: E402
from common import data_folder  # noqa: E402
from qtpy.QtCore import QEventLoop, Qt, QTimer  # noqa: E402

PLUGIN = "napari-nlbayes"


class Watch:
    """Runs the event loop under a timer of 2 ms, and notes the longest gap between its ticks."""

    def until(self, action, is_done):
        """Return the seconds until an action is done, and the longest stall in milliseconds."""
        loop, timer, ticks = QEventLoop(), QTimer(), [time.perf_counter()]

        def tick():
            ticks.append(time.perf_counter())
            if is_done():
                loop.quit()

        def start():
            action()
            timer.start(2)

        timer.setTimerType(Qt.TimerType.PreciseTimer)
        timer.timeout.connect(tick)
        QTimer.singleShot(0, start)
        loop.exec()
        timer.stop()
        return ticks[-1] - ticks[0], 1000 * np.diff(ticks).max()

    def rest(self):
        end = time.perf_counter() + 0.3
        return self.until(lambda: None, lambda: time.perf_counter() > end)[1]

    def report(self, name, action, is_done=lambda: True):
        self.rest()
        seconds, stall = self.until(action, is_done)
        print(f"| {name} | {max(stall, self.rest()):.0f} | {seconds:.1f} |", flush=True)
        return seconds

    def job(self, name, widget, button=None):
        press = (button or widget.run_button).native.click
        return self.report(name, press, lambda: not widget.panel.is_busy)


def dock(viewer, watch, name):
    opened = []
    watch.report(
        f"opening {name}", lambda: opened.extend(viewer.window.add_plugin_dock_widget(PLUGIN, name))
    )
    opened[0].raise_()
    return opened[1]


def preview_delays(viewer, watch, widget, source):
    """Time the first picture after switching on, after moving a slider, and after panning."""
    pictures = []
    widget.preview.said.connect(
        lambda text: text.startswith("Previewing… ") and pictures.append(text)
    )

    def delay(action):
        watch.until(lambda: None, lambda: not widget.preview.is_busy)
        pictures.clear()
        return watch.until(action, lambda: pictures)[0]

    def centre_on(row, column):
        viewer.scene.camera.center = source.data_to_world((0, row, column))[1:]

    viewer.scene.camera.zoom = 8 / source.scale[-1]
    centre_on(96, 96)
    on = delay(widget.previewing.native.click)
    slides = [delay(lambda n=n: viewer.dims.set_current_step(0, n)) for n in range(5)]
    pans = [
        delay(lambda n=n: centre_on(96 + 192 * (n // 2), 96 + 192 * (n % 2))) for n in (1, 2, 3)
    ]
    forecast = widget.preview_status.text()
    widget.previewing.value = False
    return (
        f"The preview's centre appears {on:.2f} s after ticking it, at most {max(slides):.2f} s "
        f"after moving a slider and {max(pans):.2f} s after panning. It says: {forecast}"
    )


def start():
    viewer = napari.Viewer()
    viewer.window.resize(1366, 740)
    viewer.open_sample(PLUGIN, "confocal")
    return viewer, Watch()


def napari_alone():
    """In a process of its own, so that it does not prepare the drawing of ours."""
    viewer, watch = start()
    pixels = viewer.layers[0].data.astype(np.float32)
    watch.report("napari alone, adding an image", lambda: viewer.add_image(pixels, units="µm"))
    watch.report("napari alone, adding points", lambda: viewer.add_points([[1, 2, 2]], units="µm"))
    viewer.close()


def main():
    print("| step | longest stall, ms | seconds |\n|---|---|---|", flush=True)
    subprocess.run([sys.executable, __file__, "alone"], check=True)
    viewer, watch = start()
    denoise = dock(viewer, watch, "Denoise")
    watch.job("first Denoise: loading", denoise)
    viewer.layers.clear()

    viewer.open(data_folder("stacks/xyc_16bit__hela-cells.tif"), plugin=PLUGIN)
    preview = denoise.previewing.native.click
    watch.report("Preview of 3 channels", preview, lambda: not denoise.preview.is_busy)
    denoise.uncertainty.value = True
    watch.job("Denoise 3 channels with error bars", denoise)
    watch.job("Check the result", denoise, denoise.check.button)
    viewer.add_points([[100, 100], [200, 300]], scale=viewer.layers[0].scale, units="µm")
    watch.job("Measure", dock(viewer, watch, "Measure"))
    train = dock(viewer, watch, "Train prior")
    train.controls["steps"].value = 300
    watch.job("Train prior", train)
    viewer.layers.clear()

    batch = dock(viewer, watch, "Batch")
    batch.images.value, batch.results.value = data_folder("formats/oib"), Path(SCRATCH.name, "out")
    watch.job("Batch", batch)

    fibres = dock(viewer, watch, "Fibre outliers")
    for path in ("fibre/usaf/flat.tif", "fibre/usaf_shift12"):
        viewer.open(data_folder(path), plugin=PLUGIN)
    watch.job("first Fibre outliers: loading and compiling", fibres)
    viewer.layers.clear()

    from napari_nlbayes import simulate

    noisy = simulate.detect(simulate.confocal_specimen((12, 512, 512)), gain=4, offset=100)
    source = viewer.add_image(noisy.astype(np.uint16))
    denoise.uncertainty.value, denoise.prior.value = False, "Built-in"
    delays = preview_delays(viewer, watch, denoise, source)
    seconds = watch.job("Denoise 12×512×512", denoise)
    print(f"\n{delays} It took {seconds:.0f} s.")
    viewer.close()


if __name__ == "__main__":
    napari_alone() if sys.argv[1:] == ["alone"] else main()
