"""Bringing a node's share of the training data close: into memory if it fits, or else onto its SSD."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from baguan.storage.errors import BaguanError
from baguan.storage.series import Series
from baguan.storage.ssd import SsdTier
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import SsdSettings
from baguan.tasks.training.ranks import Ranks


def staging_order(series: Sequence[Series]) -> list[tuple[Series, int]]:
    """00 and 12 UTC first: a 6-hour pair then needs one state from the archive, never two, which keeps its load
    even. Otherwise in a fixed random order, so that all months and both archives have their share."""
    states = [(one, time) for one in series for time in one.times.tolist()]
    shuffled = [states[index] for index in np.random.default_rng(0).permutation(len(states))]
    return sorted(shuffled, key=lambda state: state[1] % 12 != 0)


def stage_on_ssd(series: Sequence[Series], settings: SsdSettings, ranks: Ranks, reporter: Reporter) -> SsdTier:
    """Every rank must call it, with the times of its whole node."""
    folder = Path(os.path.expandvars(settings.path)).expanduser()
    if "$" in str(folder) or not folder.is_absolute():
        raise BaguanError(f"`runtime.ssd.path` must be an absolute path on every node, and here is '{folder}'.")
    tier, state_bytes = SsdTier(folder / "baguan-states" / f"node-{ranks.node}"), series[0].state_bytes
    chosen = staging_order([one for one in series if not one.held])[: int(settings.gb * 1e9 // state_bytes)]
    tier.reserve([one.digests(time) for one, time in chosen])
    if ranks.rank % ranks.node_size == 0:
        tier.evict(state_bytes, settings.gb * 1e9)
    ranks.sum(0)
    own = chosen[ranks.rank % ranks.node_size :: ranks.node_size]
    for done, (one, time) in enumerate(own, start=1):
        if ranks.stopping:
            break
        if not (tier.has(one.digests(time)) or tier.offer(one.digests(time), one.read([time])[0])):
            reporter.warn(f"{folder} takes no more; the rest is read from the archive. Lower `runtime.ssd.gb`.")
            break
        reporter.progress(done, len(own), "staging")
    ranks.sum(0)
    return tier
