"""Reaching a lead by several combinations of models: section 3.4 of Baguan."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baguan.models.forecaster import Forecaster
from baguan.tasks.model.rollout import Forcing, step_from

# The leads of the models that are applied in turn.
Route = tuple[int, ...]


@dataclass(frozen=True)
class Pruning:
    members: int = 1
    extra_steps: int = 0


def routes_to(last: int, leads: Sequence[int], pruning: Pruning) -> dict[int, list[Route]]:
    """The members at every hour that can be reached. Each extends one of an earlier hour, so it costs one step.

    Those that take more than `extra_steps` beyond the shortest are dropped. Of too many, an even spread from the
    shortest to the longest is kept, since routes of one length err alike.
    """
    routes: dict[int, list[Route]] = {0: [()]}
    for hour in range(1, last + 1):
        found = [(*route, lead) for lead in leads for route in routes.get(hour - lead, ())]
        if found := sorted(found, key=lambda route: (len(route), [-lead for lead in route])):
            found = [route for route in found if len(route) <= len(found[0]) + pruning.extra_steps]
            kept = np.linspace(0, len(found) - 1, min(len(found), pruning.members)).round().astype(int)
            routes[hour] = [found[index] for index in kept]
    return routes


@dataclass(frozen=True)
class Ensemble:
    """Of models by their leads. With one model it is a plain rollout."""

    models: Mapping[int, Forecaster]
    pruning: Pruning

    def forecast(
        self, initial: np.ndarray, times: np.ndarray, leads: Sequence[int], forcing: Forcing | None = None
    ) -> Iterator[Tensor]:
        """As `rollout`, but yields (members, starts, channels, rows, cols) at the ascending `leads` in hours."""
        members = routes_to(leads[-1], list(self.models), self.pruning)
        needed = {route[:steps] for lead in leads for route in members[lead] for steps in range(1, len(route) + 1)}
        order = sorted(needed, key=lambda route: (sum(route), route))
        last_use = {route[:-1]: route for route in order}
        states: dict[Route, Tensor] = {(): torch.from_numpy(initial)}
        del initial
        for lead in leads:
            while order and sum(route := order[0]) <= lead:
                model, before = self.models[route[-1]], order.pop(0)[:-1]
                states[route] = step_from(model, states[before], times + sum(before), forcing)
                if last_use[before] == route:
                    del states[before]
                states[route] = model.constrain(states[route])
            own = members[lead]
            yield torch.stack([states[route] for route in own]) if len(own) > 1 else states[own[0]][None]
            for route in set(own) - last_use.keys():
                del states[route]


def mean_of(members: Tensor) -> Tensor:
    return members.mean(dim=0) if len(members) > 1 else members[0]
