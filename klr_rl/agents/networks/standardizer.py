"""Standardizes numbers by running moments, from which isolated outliers are kept out."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from klr_rl.agents.config.hyperparameters import PolicyHyperparameters
from klr_rl.agents.networks.arrays import (
    DeviceConstant,
    convert_like,
    to_float32,
    to_numpy,
)
from klr_rl.risk import Array

_RECURRENCE_COUNT = 2  # Batches with outliers, after which plausible ones are rare values.
_PLAUSIBLE_UNITS = 100  # The spread that a feature may have, before it has varied.


class Standardizer(nn.Module):
    """A sparse feature is scaled by the size of its rare values, so that they stay distinct."""

    deviations: torch.Tensor  # Each feature's sum of absolute deviations.
    outlier_counts: torch.Tensor  # Of the batches in which each feature had an outlier.

    def __init__(self, space: Any, config: PolicyHyperparameters) -> None:
        super().__init__()
        self.size, self.config = math.prod(space.shape), config
        # Rounding a wider type first would erase small changes around a large offset.
        self.dtype = np.result_type(space.dtype, np.float32)
        with np.errstate(over="ignore"):
            widths = np.subtract(
                getattr(space, "high", 1), getattr(space, "low", 0), dtype=float
            ).ravel()
        self.widths = np.where(widths < 1e9, widths, 0.0)
        self.mean, self.scale = DeviceConstant(np.empty(0)), DeviceConstant(np.empty(0))
        for name in ("deviations", "outlier_counts"):
            self.register_buffer(name, torch.zeros(self.size, dtype=torch.float64))
        self._set_moments(np.zeros((3, self.size)))

    def forward(self, x: Array) -> Array:
        rows = (x if self.dtype == np.float64 else to_float32(x)).reshape(x.shape[0], self.size)
        rows, clip = (rows - self.mean.get(x)) * self.scale.get(x), self.config.observation_clip
        return to_float32(rows.clip(-clip, clip)).T

    def update_moments(self, x: np.ndarray) -> None:
        """Chan, Golub and LeVeque's pairwise update."""
        count, mean, squares = self.moments
        x = self._replace_outliers(x.reshape(len(x), -1).astype(float))
        batch_mean, total = x.mean(axis=0), count + len(x)
        shift = batch_mean - mean
        squares = squares + ((x - batch_mean) ** 2).sum(axis=0) + shift**2 * count * len(x) / total
        mean, moved = mean + shift * (len(x) / total), abs(shift) * (count * len(x) / total)
        # The second term bounds what the mean's move adds to the earlier deviations.
        self.deviations += convert_like(abs(x - mean).sum(axis=0) + moved, self.deviations)
        self._set_moments(np.array([total, mean, squares]))

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.moments)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._set_moments(to_numpy(state).reshape(self.moments.shape).copy())

    def _replace_outliers(self, x: np.ndarray) -> np.ndarray:
        """An outlier would alone multiply the standard deviation by `observation_outlier_factor`.

        It is compared with the earlier data and the winsorized batch, so a lasting change is none.
        """
        (count, mean, squares), factor = self.moments, self.config.observation_outlier_factor
        if factor == math.inf or (abs(x - mean) <= factor * np.sqrt(squares)).all():
            return x
        rank, ordered = min(max(len(x) // 50, 8), len(x) // 4), np.sort(x, axis=0)
        core = x.clip(ordered[rank], ordered[-1 - rank]) if rank or not count[0] else mean[None]
        center = mean + (core - mean).sum(axis=0) / (count + len(core))
        spread = np.sqrt(
            squares + count * (center - mean) ** 2 + ((core - center) ** 2).sum(axis=0)
        )
        plausible = np.maximum(get_plausible_spread(center), self.widths)
        spread = np.where(
            self._has_varied(center, spread / (count + len(x)) ** 0.5), spread, plausible
        )
        is_outlier = abs(x - center) > factor * spread
        is_recurring = to_numpy(self.outlier_counts) >= _RECURRENCE_COUNT
        self.outlier_counts += convert_like(is_outlier.any(axis=0), self.outlier_counts)
        return np.where(is_outlier & ~(is_recurring & (abs(x - center) <= plausible)), center, x)

    def _has_varied(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """By more than rounding, in the observations or in the sum that gives their mean."""
        return std > max(float(np.finfo(self.dtype).eps), 1e-13) * np.abs(mean)

    def _set_moments(self, moments: np.ndarray) -> None:
        """Rows: the count, the mean, and the sum of squared deviations."""
        count, mean, squares = self.moments = moments
        std = np.sqrt(np.maximum(squares, 0) / np.maximum(count, 1))
        # 1.25 for a Gaussian, and 1/√(4p) for a feature that is nonzero at the rate p.
        sparsity = std * count / np.maximum(to_numpy(self.deviations), 1e-300)
        excess = (sparsity / self.config.max_observation_sparsity) ** 2
        widened = std * np.maximum(np.minimum(excess, sparsity), 1)
        # A feature that has not varied yet keeps its own units.
        std = np.where(self._has_varied(mean, std), widened, np.maximum(np.abs(mean), 1))
        self.mean.set(mean.astype(self.dtype))
        self.scale.set((1 / std).astype(np.float32))


def get_plausible_spread(mean: np.ndarray) -> np.ndarray:
    return _PLAUSIBLE_UNITS * np.maximum(np.abs(mean), 1)
