"""The Brier score of a random ensemble's probabilities of the extremes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from baguan.tasks.verify.cases import Case, Measure, Metrics, Records, Subject
from baguan.tasks.verify.extremes import Extremes
from baguan.tasks.verify.regions import Regions


def brier_statistics(
    members: np.ndarray, truth: np.ndarray, threshold: np.ndarray | float, above: bool, regions: Regions
) -> np.ndarray:
    """(members, starts, rows, cols), and a truth that is NaN where points do not count, to (starts, regions, 2)."""
    predicted, observed = (field >= threshold if above else field < threshold for field in (members, truth))
    counted = ~np.isnan(truth)
    weight, squares = (
        regions.sums(torch.from_numpy(one)) for one in (counted, (predicted.mean(axis=0) - observed) ** 2 * counted)
    )
    return torch.stack([weight > 0, squares / weight.clamp(min=1e-30)], dim=-1).numpy()


def metrics(sums: np.ndarray) -> Metrics:
    return {"brier": (sums[..., 1] / sums[..., 0], "1")}


def measure(verification: Any, leads: Sequence[int]) -> Measure | None:
    if leads == [0]:
        return None
    extremes = Extremes(verification.extremes, verification.percentiles, regions := verification.regions)

    def statistics(case: Case) -> Records:
        for name, event in extremes.events.items():
            if case.random and case.members is not None and event.variable in case:
                fields = case.members[:, :, case.index(event.variable)].cpu().numpy(), case.analysis(event.variable)
                found = brier_statistics(*fields, extremes.thresholds[name], event.above is not None, regions)
                yield Subject("brier", event.variable, "1", case.leads, regions.names, name), found

    return statistics
