"""The outlier paper's experiment, for both models and both baselines, as its Figure 2 plots it.

Usage: python benchmarks/fibre_paper.py FIGURE.png
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
from matplotlib.figure import Figure
from scattered import make_problem
from skimage import data

NOISE_VARIANCES, RATES = (0, 1, 10), (0.01, 0.05, 0.1)
OUTLIERS = list(product((0, 255, 500), (10, 100, 10_000)))
METHODS = {
    "median filter": {"model": "median"},
    "published, outliers off": {"model": "published", "outliers": "none"},
    "published": {"model": "published"},
    "adaptive": {},
}


def errors(case):
    noise, rate, (mean, variance) = case
    problem = make_problem(data.camera(), rate, mean, 0, variance, noise)
    return [problem.rmse(problem.restore(chains=1, **options)) for options in METHODS.values()]


def main(path):
    with ThreadPoolExecutor(2) as pool:
        table = np.array(list(pool.map(errors, product(NOISE_VARIANCES, RATES, OUTLIERS))))
    figure = Figure(figsize=(13, 8), layout="constrained")
    panels = figure.subplots(3, 3, sharex=True, sharey=True).ravel()
    cases = product(NOISE_VARIANCES, RATES)
    for panel, (noise, rate), rows in zip(panels, cases, np.split(table, 9), strict=True):
        for number, name in enumerate(METHODS):
            panel.bar(np.arange(9) + 0.2 * (number - 1.5), rows[:, number], 0.2, label=name)
        panel.set(title=f"σ² = {noise}, {rate:.0%} outliers", yscale="log")
        panel.set_xticks(range(9), [f"{mean}\n{variance}" for mean, variance in OUTLIERS], size=8)
    figure.supxlabel("outliers' mean μ, and below it their variance s²")
    figure.supylabel("RMSE")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=80)
    for name, column in zip(METHODS, table.T, strict=True):
        best = np.sum(column == table.min(axis=1))
        print(f"{name}: mean RMSE {column.mean():.1f}; the best in {best} of {len(table)} settings")


if __name__ == "__main__":
    main(sys.argv[1])
