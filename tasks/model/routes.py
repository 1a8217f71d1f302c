"""Reaching a lead by several combinations of models: section 3.4 of Baguan."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baguan.models.forecaster import Forecaster
from baguan.storage.periods import ORIGIN
from baguan.tasks.core.settings import Runtime
from baguan.tasks.model.files import Description, Stored, load_forecaster
from baguan.tasks.model.rollout import Forcing, rollout, step_from

# The leads of the models that are applied in turn.
Route = tuple[int, ...]
_ELEMENTS_AT_ONCE = 2**19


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
    """Of models by their leads, whose members are the routes through them."""

    models: Mapping[int, Forecaster]
    pruning: Pruning

    @property
    def main(self) -> Forecaster:
        """That of the shortest lead."""
        return self.models[min(self.models)]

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
                outside = forcing(times + sum(route)) if forcing else None
                states[route] = step_from(model, states[before], times + sum(before), outside)
                if last_use[before] == route:
                    del states[before]
                states[route] = model.constrain(states[route])
            own = members[lead]
            yield torch.stack([states[route] for route in own]) if len(own) > 1 else states[own[0]][None]
            for route in set(own) - last_use.keys():
                del states[route]


@dataclass(frozen=True)
class Rollouts(Ensemble):
    """Of one model: a plain rollout or, if it takes so many numbers of `noise`, `pruning.members` random ones.

    A member's noise follows from the `seed`, its start and its number, whatever is forecast with it.
    """

    noise: int = 0
    seed: int = 0

    def forecast(
        self, initial: np.ndarray, times: np.ndarray, leads: Sequence[int], forcing: Forcing | None = None
    ) -> Iterator[Tensor]:
        if self.noise:
            return self._members(torch.from_numpy(initial), times, leads, forcing)
        step = self.main.lead_hours
        return _at_leads(rollout(self.main, initial, times, leads[-1] // step, forcing), step, leads)

    def _members(
        self, initial: Tensor, times: np.ndarray, leads: Sequence[int], forcing: Forcing | None
    ) -> Iterator[Tensor]:
        model, count = self.main, self.pruning.members
        at_once = max(1, _ELEMENTS_AT_ONCE // initial.numel())
        groups = [range(first, min(first + at_once, count)) for first in range(0, count, at_once)]
        randoms = [
            [np.random.default_rng([self.seed, int(time) - ORIGIN, m]) for m in group for time in times]
            for group in groups
        ]
        states = [torch.cat([initial] * len(group)) if len(group) > 1 else initial for group in groups]
        del initial
        for lead in range(model.lead_hours, leads[-1] + 1, model.lead_hours):
            outside, made = forcing(times + lead) if forcing else None, []
            for index, group in enumerate(groups):
                noise = torch.from_numpy(
                    np.stack([one.standard_normal(self.noise, np.float32) for one in randoms[index]])
                )
                own = outside if outside is None else torch.cat([outside] * len(group))
                now = np.tile(times + lead - model.lead_hours, len(group))
                made.append(model.constrain(step_from(model, states[index], now, own, noise)))
                states[index] = model.following(states[index], made[-1])
            if lead in leads:
                yield torch.cat(made).unflatten(0, (count, -1))


def _at_leads(states: Iterator[Tensor], step: int, leads: Sequence[int]) -> Iterator[Tensor]:
    """Without keeping a state alive while the next is made."""
    for lead in range(step, leads[-1] + 1, step):
        if lead in leads:
            yield next(states)[None]
        else:
            next(states)


def load_ensemble(files: Mapping[int, Stored], pruning: Pruning, runtime: Runtime) -> Ensemble:
    """From each lead's finished model."""
    models = {lead: load_forecaster(one, runtime) for lead, one in files.items()}
    if len(models) > 1:
        return Ensemble(models, pruning)
    about = Description.of(next(iter(files.values())))
    return Rollouts(models, pruning, about.architecture.noise, about.stored["inputs"]["seed"])


def mean_of(members: Tensor) -> Tensor:
    return members.mean(dim=0) if len(members) > 1 else members[0]
