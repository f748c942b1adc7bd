"""Bad input gets its cause, and our own faults keep their traceback."""

import pytest
import tifffile
from phantoms import phantom

from napari_nlbayes.cli import main
from napari_nlbayes.denoising.noise import channels


@pytest.mark.parametrize("command", ["denoise raw.tif -o out", "train raw.tif -o p.safetensors"])
def test_a_fault_of_ours_is_not_blamed_on_the_input(command, tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("raw.tif", 0 * phantom((48, 48))[1])
    assert main(command.split()) == 1
    assert "The image is constant" in capsys.readouterr().err
    assert not caplog.records

    def faulty_fit(planes):
        return planes[0] + planes[0][:5]

    monkeypatch.setattr(channels, "fit_noise", faulty_fit)
    assert main(command.split()) == 1
    assert "Something unexpected went wrong (ValueError: operands" in capsys.readouterr().err
    assert "in faulty_fit" in caplog.text
