"""Train the network that tells objects from tissue, on simulated frames alone.

Usage: NLBAYES_DATA=folder python benchmarks/train_fibres.py [--frames N] [--epochs N] [--output F]

Of the real data it reads only `specimens`, as scenes that the simulated probes look at.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from common import data_folder
from fibre_recipe.examples import examples
from fibre_recipe.frames import Frames
from fibre_recipe.tissue import read_specimens
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from napari_nlbayes.fibres.sampler.network import MEMBER_CORES, WEIGHTS_FILE, WEIGHTS_FORMAT

HIDDEN, BATCH, FRAMES_PER_STOCK = (256, 160, 96), 2048, 4000


def simulated(seed):
    frames = Frames(read_specimens(data_folder("specimens")), seed, stock=32)
    parts = [examples(frames.frame(), frames.rng) for _ in range(FRAMES_PER_STOCK)]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def simulate(frames):
    with ProcessPoolExecutor(2) as pool:
        parts = list(pool.map(simulated, range(frames // FRAMES_PER_STOCK)))
    return [torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True)]


def loss_of(outputs, targets, weights, log_loads):
    """A frame's true load is added to the log odds, so that the network need not guess it."""
    targets = targets.float()
    of_peaks = cross_entropy(outputs[:, 0] + log_loads, targets[:, 0], weights)
    of_members = cross_entropy(outputs[:, 1:], targets[:, 1:], targets[:, :1])
    return of_peaks + 4 * of_members


def train(features, *truth, epochs, hidden=HIDDEN):
    """Return the layers' weights. The features' standardisation is folded into the first."""
    torch.manual_seed(0)
    sample = features[:: len(features) // 100_000].float()
    mean, sd = sample.mean(0), sample.std(0)
    layers = [nn.Linear(*x) for x in pairwise((features.shape[1], *hidden, MEMBER_CORES + 1))]
    network = nn.Sequential(*[x for layer in layers for x in (layer, nn.ReLU())][:-1])
    steps = len(features) // BATCH
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.03, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, epochs * steps, pct_start=0.05)
    for epoch in range(epochs):
        total = 0
        for rows in torch.randperm(len(features))[: steps * BATCH].view(steps, BATCH):
            with torch.autocast("cpu", torch.bfloat16):
                outputs = network((features.index_select(0, rows).float() - mean) / sd)
            loss = loss_of(outputs.float(), *(column.index_select(0, rows) for column in truth))
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimiser.step()
            schedule.step()
            total += loss.item() / steps
        print(f"epoch {epoch + 1} of {epochs}: loss {total:.4f}", flush=True)
    arrays = {}
    with torch.no_grad():
        layers[0].weight /= sd
        layers[0].bias -= layers[0].weight @ mean
        for n, layer in enumerate(layers):
            arrays |= {f"weights.{n}": layer.weight.T.numpy(), f"biases.{n}": layer.bias.numpy()}
    return arrays


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=144_000)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", default=WEIGHTS_FILE)
    options = parser.parse_args()
    WEIGHTS_FORMAT.write(
        options.output, train(*simulate(options.frames), epochs=options.epochs), {}
    )
