"""Train the bundled prior, as docs/bundled-prior.md describes.

Usage: NLBAYES_DATA=folder python benchmarks/train_bundled.py WORK_FOLDER [--stages N]

Each stage leaves a prior in the folder, and the last is the bundled one. Run the same command
again to resume.
"""

import argparse
import time
import warnings
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import torch
from recipe import sources
from recipe.scenes import Scenes
from recipe.stages import STAGES
from recipe.trainer import Trainer

import napari_nlbayes as nlb
from napari_nlbayes.core.jobs import finish
from napari_nlbayes.denoising.hardware import CPU
from napari_nlbayes.denoising.priors.convolutional.network import ConvolutionalArchitecture
from napari_nlbayes.denoising.training.checkpoints import CheckpointFile
from napari_nlbayes.denoising.training.loop import TrainingStage, optimise

GEOMETRY = nlb.Geometry(surroundings=False)
LICENCE = (
    "CC BY-SA 4.0. Trained in part on the Fluorescence Microscopy Denoising dataset (Zhang et al., "
    "CVPR 2019, DOI 10.7274/r0-ed2r-4052, CC BY-SA 4.0) and on the public images that "
    "bundled.NOTICE in napari-nlbayes credits."
)


def untrained():
    names = [
        "simulated specimens",
        *sources.FIELDS,
        *sources.WIDEFIELD,
        *(path.stem for path in sources.specimen_paths()),
    ]
    provenance = {
        "version": nlb.__version__,
        "images": [{"name": name} for name in names],
        "seed": 0,
        "started_from": None,
        "notes": [],
        "licence": LICENCE,
        "cpu_minutes": 0,
    }
    return nlb.Prior.build(GEOMETRY, ConvolutionalArchitecture(), provenance)


def cleaned(planes, prior):
    local = replace(prior, geometry=replace(GEOMETRY, group=0))
    with warnings.catch_warnings(action="ignore"):
        return [nlb.denoise(plane, prior=local, device="cpu").image for plane in planes]


def real_pictures(folder, number):
    means = sources.fmd_means()
    if number == 1:
        return sources.pictures(means, [])
    first = nlb.load_prior(folder / "stage1.safetensors")
    clean = sources.cached(
        folder / "pictures.npz", lambda: cleaned([*means, *sources.specimen_planes()], first)
    )
    return sources.pictures(clean[: len(means)], clean[len(means) :])


def train_stage(prior, folder, number):
    stage, start = STAGES[number - 1], time.process_time()
    scenes = Scenes(
        sources.cached(folder / "planes.npz", sources.simulated_planes),
        sources.cached(folder / "volumes.npz", sources.simulated_volumes),
        real_pictures(folder, number),
        stage.picture_share,
    )
    pairs = sources.RealPairs(sources.FIELDS + (sources.WIDEFIELD if stage.uses_widefield else []))
    trainer = Trainer(prior.model.network, stage, scenes, pairs, number)
    planned = TrainingStage(
        lambda *_: trainer,
        stage.steps * (stage.planes + stage.stacks) * stage.side**2,
        stage.steps,
        checkpoint=CheckpointFile(folder, f"stage{number}"),
    )
    trained = finish(optimise(prior, [planned], CPU, report))
    # The loss is no measure of merit, as its emphasis is relative. So the last step is kept.
    return replace(trained, model=trainer.snapshot()).with_provenance(
        step=stage.steps,
        trained=datetime.now(UTC).isoformat(timespec="seconds"),
        stage=number,
        images=untrained().provenance["images"],
        cpu_minutes=round(prior.provenance["cpu_minutes"] + (time.process_time() - start) / 60),
    )


def report(state):
    print(f"{state.step}: {state.loss:.4f}, held out {state.validation_loss:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stages", type=int, default=len(STAGES), help="stop after this many")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    # Tiny gradients would otherwise slow the processor down.
    torch.set_flush_denormal(True)
    prior = untrained()
    for number in range(1, options.stages + 1):
        path = options.folder / f"stage{number}.safetensors"
        if not path.exists():
            train_stage(prior, options.folder, number).save(path)
        prior = nlb.load_prior(path)
        path.with_suffix(".checkpoint").unlink(missing_ok=True)
        print(f"{path}: {prior.provenance['cpu_minutes']} minutes of CPU so far", flush=True)


if __name__ == "__main__":
    main()
