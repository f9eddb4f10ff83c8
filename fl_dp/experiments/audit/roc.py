"""The plot of attacks' ROC curves against the most that a guarantee allows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.report.plots import rendered
from fl_dp.results.report.templates import embedded

# From false-positive rates to the greatest true-positive ones, or to None where nothing is claimed.
Bound = Callable[[NDArray[np.float64]], NDArray[np.float64] | None]


class Curve(NamedTuple):
    label: str
    colour: str
    truths: NDArray[Any]
    scores: NDArray[Any]


def roc_plot(curves: Sequence[Curve], bound: Bound, epsilon: float) -> str | None:
    """Return the plot as the source of a page's image. `bound` is that of `epsilon`."""
    claim = f"The most that ε = {epsilon_text(epsilon)} allows"
    return embedded(rendered(lambda: _figure(curves, bound, claim), ["svg"])["svg"])


def _figure(curves: Sequence[Curve], bound: Bound, claim: str) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    linear, logarithmic = figure.subplots(1, 2)
    least = 2 / min(len(curve.scores) for curve in curves)
    rates = np.union1d(np.geomspace(least, 1, 100), np.linspace(0, 1, 101))
    allowed = bound(rates)
    for axes in (linear, logarithmic):
        for curve in curves:
            false_rates, true_rates, _ = roc_curve(curve.truths, curve.scores)
            axes.plot(false_rates, true_rates, color=curve.colour, label=curve.label)
        if allowed is not None:
            axes.plot(rates, allowed, "--", color="#d55e00", label=claim)
        axes.plot(rates, rates, ":", color="#888888", label="Guessing")
        axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    linear.set(xlim=(-0.01, 1), ylim=(0, 1.01), title="The whole curve")
    logarithmic.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.1))
    logarithmic.set_title("At few false alarms")
    for axis in (logarithmic.xaxis, logarithmic.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    figure.legend(*linear.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
