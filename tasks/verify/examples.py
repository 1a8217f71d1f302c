"""The fields and the plume of one forecast, which are kept for the report."""

from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from baguan.storage.outputs import Output
from baguan.storage.series import Series
from baguan.tasks.verify.cases import Case

EXAMPLE, PLUME = "example.safetensors", "plume.safetensors"
_LEAD = 24


class Example:
    """Of the first of the `starts` that can be verified a day ahead, or else at the nearest lead."""

    def __init__(
        self, output: Output, names: Sequence[str], truth: Series, starts: np.ndarray, leads: Sequence[int]
    ) -> None:
        verified = [lead for lead in leads if truth.has(starts + lead).any()]
        self._lead = max((lead for lead in verified if lead <= _LEAD), default=verified[0])
        self._start = starts[truth.has(starts + self._lead)][0]
        self._output, self._names, self._plume = output, names, dict[str, np.ndarray]()

    def offer(self, case: Case) -> None:
        if self._start not in case.starts:
            return
        row = int(np.searchsorted(case.starts, self._start))
        if case.lead == self._lead:
            fields = {name: case.forecast(name)[row] for name in self._names if name in case}
            moment = {"start and lead": np.array([self._start, case.lead])}
            self._output.write(EXAMPLE, safetensors.numpy.save(fields | moment))
        if case.random and case.verified_at[row] == self._start + case.lead:
            self._extend_plume(case, row)

    def _extend_plume(self, case: Case, row: int) -> None:
        """At the valid point nearest the middle, a row for each lead: the lead, the analysis and the members."""
        assert case.members is not None
        for name in self._names:
            points = np.argwhere(case.valid[index := case.index(name)])
            down, across = points[((points - np.array(case.valid.shape[1:]) // 2) ** 2).sum(axis=1).argmin()]
            truth, members = case.truth[row, index, down, across], case.members[:, row, index, down, across]
            self._plume[name] = np.array([*self._plume.get(name, ()), [case.lead, truth.item(), *members.tolist()]])
            self._plume[f"{name} place"] = np.array([self._start, down, across])
        self._output.write(PLUME, safetensors.numpy.save(self._plume))
