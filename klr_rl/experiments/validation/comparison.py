"""Learned against exact values and actions, on a sample of Box observations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure


@dataclass(frozen=True)
class SampleComparison:
    agent: Any
    v: np.ndarray
    exact_v: np.ndarray
    actions: np.ndarray
    exact_actions: np.ndarray

    def draw_plot(self) -> Figure:
        figure = Figure(figsize=(10, 4.4), layout="constrained")
        panels = [("V", self.exact_v, self.v), ("action", self.exact_actions, self.actions)]
        for axes, (name, exact, learned) in zip(figure.subplots(1, 2), panels, strict=True):
            axes.scatter(exact, learned, s=8, color="#0072B2")
            axes.axline((exact.mean(),) * 2, slope=1, color="black", linewidth=0.8, zorder=0)
            axes.set(xlabel=f"Exact {name}", ylabel=f"Learned {name}")
        return figure
