"""The optimisers of a training, and their schedule."""

import math

import torch
from torch import nn

from baguan.models.muon import Muon
from baguan.storage.checkpoints import Tensors, under_prefix
from baguan.tasks.training.ranks import spread_like
from baguan.tasks.training.settings import Optimisation


def learning_rate(settings: Optimisation, step: int) -> float:
    """For the step that follows `step` finished ones."""
    warmup = round(settings.warmup * settings.steps)
    if step < warmup:
        return settings.learning_rate * (step + 1) / warmup
    if settings.schedule == "constant":
        return settings.learning_rate
    remaining = (1 + math.cos(math.pi * (step - warmup) / (settings.steps - warmup))) / 2
    return settings.final_learning_rate + remaining * (settings.learning_rate - settings.final_learning_rate)


class Optimisers:
    """Only weight matrices decay, and only they can be Muon's. `moments` are whole tensors from a checkpoint."""

    def __init__(self, model: nn.Module, settings: Optimisation, moments: Tensors) -> None:
        self._named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.parameters = list(self._named.values())
        is_matrix = {name: name.endswith("weight") and p.ndim > 1 for name, p in self._named.items()}
        matrices = [parameter for name, parameter in self._named.items() if is_matrix[name]]
        groups = [{"params": [p for name, p in self._named.items() if not is_matrix[name]], "weight_decay": 0.0}]
        self._all: list[torch.optim.Optimizer] = []
        if settings.optimiser == "muon":
            self._all.append(Muon(matrices, settings.weight_decay))
        else:
            groups.append({"params": matrices, "weight_decay": settings.weight_decay})
        self._all.append(torch.optim.AdamW(groups, betas=settings.betas, fused=True))
        for name, parameter in self._named.items():
            if own := under_prefix(name, moments):
                owner = self._all[0 if is_matrix[name] else -1]
                owner.state[parameter] = {k: spread_like(v.to(parameter.device), parameter) for k, v in own.items()}

    def step(self, rate: float) -> None:
        for optimiser in self._all:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()

    def moments(self) -> Tensors:
        return {
            f"{name}/{key}": value
            for optimiser in self._all
            for name, parameter in self._named.items()
            for key, value in optimiser.state.get(parameter, {}).items()
        }
