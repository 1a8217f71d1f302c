"""Normalisation, the global residual, bounds and masks around a bare network."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from baguan.models.diffusion import Diffusion
from baguan.models.forcing import Insolation, boundary_mask
from baguan.models.network import Network
from baguan.models.pieces import pieces_of
from baguan.models.siamese import Baguan


class Forecaster(nn.Module):
    """Advances a state in physical units by one lead. The first `inputs` channels are read and, if it is
    `residual`, given an increment; the rest are predicted directly. Its buffers make a stored model
    self-contained."""

    mean: Tensor
    std: Tensor
    scale: Tensor
    lower: Tensor
    upper: Tensor
    valid: Tensor
    statics: Tensor
    change_std: Tensor

    def __init__(
        self,
        network: Network,
        inputs: int,
        statics: int,
        lead_hours: int = 6,
        residual: bool = True,
        boundary_width: int = 0,
        insolation: Insolation | None = None,
        history: int = 1,
        synthetic_offset: bool = False,
        diffusion: Diffusion | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.inputs, self.lead_hours, self.residual = inputs, lead_hours, residual
        self.boundary_width, self.insolation = boundary_width, insolation
        channels, grid = network.outputs, network.grid
        # `scale` is the size, in physical units, of one unit of the network's output.
        for name, start in (("mean", 0), ("std", 1), ("scale", 1), ("lower", -torch.inf), ("upper", torch.inf)):
            self.register_buffer(name, torch.full((channels, 1, 1), float(start)))
        self.register_buffer("valid", torch.ones(channels, *grid, dtype=torch.bool))
        self.register_buffer("statics", torch.zeros(statics, *grid))
        self.history, self.diffusion = history, diffusion
        if history > 1:
            self.register_buffer("change_std", torch.ones(channels, 1, 1))
        # Synthetic years are older than the real ones, and so of another climate. Without an offset that only
        # their samples get, forecasts would drift towards the mean of both.
        self.synthetic_offset = nn.Parameter(torch.zeros(channels, 1, 1)) if synthetic_offset else None

    def forward(
        self,
        states: Tensor,
        day: Tensor,
        hour: Tensor,
        drop_path_draws: Tensor | None = None,
        forcing: Tensor | None = None,
        noise: Tensor | None = None,
        synthetic: Tensor | None = None,
    ) -> Tensor:
        """The next state (batch, channels, rows, cols) before `constrain`, in physical units and without NaN.

        `states`: (batch, channels or inputs, rows, cols), NaN where missing; with a history, (batch, history, …)
        with the oldest first. `day` from 0 and `hour` UTC, both (batch,), are those of the newest. `forcing`: the
        next state, of which only the boundary is read; or for a regional Baguan, the coarse tokens. `noise`:
        (batch, any number) for an ensemble's members. `synthetic`: (batch,), true for such a sample.
        """
        boundary, extra = (forcing, {}) if self.boundary_width or forcing is None else (None, {"outer": forcing})
        extra |= {} if noise is None else {"noise": noise}
        pieces = self.normalised(states, day, hour, boundary)
        tokens = self.network.encode(pieces, day, hour, drop_path_draws, **extra)
        after = self.next_state(self.newest(states), tokens)
        if self.synthetic_offset is not None and synthetic is not None:
            after = after + self.scale * self.synthetic_offset * synthetic[:, None, None, None]
        if boundary is None:
            return after
        forced = torch.where(self._forced(boundary), boundary[:, : self.inputs], after[:, : self.inputs])
        return torch.cat([forced, after[:, self.inputs :]], dim=1)

    def newest(self, states: Tensor) -> Tensor:
        return states[:, -1] if self.history > 1 else states

    def following(self, states: Tensor, after: Tensor) -> Tensor:
        """What the next step takes, from what this one took and its `constrain`ed result."""
        if self.history == 1:
            return after
        return torch.cat([states[:, 1:, : self.inputs].to(after.device), after[:, None, : self.inputs]], dim=1)

    def _boundary(self) -> Tensor:
        return boundary_mask(self.network.grid, self.boundary_width, self.mean.device)

    def _forced(self, forcing: Tensor) -> Tensor:
        return self._boundary() & self.valid[: self.inputs] & ~forcing[:, : self.inputs].isnan()

    @property
    def predicted(self) -> Tensor:
        """(channels, rows, cols): the points that are the model's own work, and so count in the loss."""
        return self.valid & ~self._boundary() if self.boundary_width else self.valid

    def _pieces(self, state: Tensor) -> list[slice]:
        return pieces_of(self.inputs, state[:, 0].numel())

    def normalised(
        self, states: Tensor, day: Tensor, hour: Tensor, boundary: Tensor | None = None
    ) -> Iterator[Tensor]:
        """The network's inputs, a few channels at a time: the state, the statics, the sunshine, how the
        boundary will change, and how each earlier state changed into the next."""
        state = self.newest(states)
        for piece in self._pieces(state):
            yield (self._known(state, piece) - self.mean[piece]) / self.std[piece]
        yield self.statics.expand(len(state), -1, -1, -1)
        if self.insolation:
            yield self.insolation(day, hour, self.lead_hours)
        if self.boundary_width:
            own = slice(self.inputs)
            boundary = torch.full_like(state, torch.nan) if boundary is None else boundary
            yield torch.where(
                self._forced(boundary), (boundary[:, own] - self._known(state, own)) / self.scale[own], 0.0
            )
        for back in range(1, self.history):
            for piece in self._pieces(state):
                change = self._known(states[:, -back], piece) - self._known(states[:, -back - 1], piece)
                yield change / self.change_std[piece]

    def next_state(self, state: Tensor, tokens: Tensor) -> Tensor:
        bases = (self._base(state, piece) for piece in self._pieces(state))
        parts = [self._changed(base, tokens, piece) for base, piece in zip(bases, self._pieces(state), strict=True)]
        if (direct := slice(self.inputs, len(self.mean))).start < direct.stop:
            parts.append(self._changed(self.mean[direct], tokens, direct))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _base(self, state: Tensor, piece: slice) -> Tensor:
        if not self.residual:
            return self.mean[piece]
        known = self._known(state, piece)
        return self.diffusion(known, self.valid[piece], piece) if self.diffusion else known

    def _known(self, state: Tensor, piece: slice) -> Tensor:
        return torch.where(self.valid[piece] & ~state[:, piece].isnan(), state[:, piece], self.mean[piece])

    def _changed(self, base: Tensor, tokens: Tensor, piece: slice) -> Tensor:
        return base + self.scale[piece] * self.network.decode(tokens, piece)

    def constrain(self, state: Tensor) -> Tensor:
        """Within physical bounds, and NaN where the variable does not exist."""
        return state.clamp(self.lower, self.upper).masked_fill_(~self.valid, torch.nan)


class Reconstructor(Forecaster):
    """Makes a state from a few of its patches and, if it is `residual`, from all of an earlier state."""

    network: Baguan

    def forward(  # type: ignore[override]
        self, first: Tensor, second: Tensor, day: Tensor, hour: Tensor, hours: Tensor, places: Tensor
    ) -> Tensor:
        # Dropping the masked tokens is not enough: a global grid's padding repeats points in other patches.
        shown = self.normalised(torch.where(self.network.points_of(places), second, torch.nan), day, hour)
        earlier = self.normalised(first, day, hour) if self.residual else None
        return self.next_state(first, self.network.reconstruct(earlier, shown, day, hour, hours, places))
