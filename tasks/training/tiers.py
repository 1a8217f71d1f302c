"""Bringing a node's share of the training data close: into memory if it fits, or else onto its SSD."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
from rich.filesize import decimal

from baguan.storage.errors import BaguanError
from baguan.storage.folder import Folder
from baguan.storage.series import Series
from baguan.storage.ssd import SsdTier
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import SsdSettings
from baguan.tasks.training.ranks import Ranks

_NAME = "baguan-states"
_DISK_FORMATS = {"ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay"}


def staging_order(series: Sequence[Series]) -> list[tuple[Series, int]]:
    """00 and 12 UTC first: a 6-hour pair then needs one state from the archive, never two, which keeps its load
    even. Otherwise in a fixed random order, so that all months and both archives have their share."""
    states = [(one, time) for one in series for time in one.times.tolist()]
    shuffled = [states[index] for index in np.random.default_rng(0).permutation(len(states))]
    return sorted(shuffled, key=lambda state: state[1] % 12 != 0)


def _is_local_disk(path: Path) -> bool:
    """Neither a network's file system nor memory."""
    mounts = [one for one in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(one.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda one: len(one.mountpoint)).fstype in _DISK_FORMATS


def tier_folder(settings: SsdSettings, root: Folder) -> Path | None:
    """None if no path is set and this node has no disk of its own to offer."""
    if settings.path:
        folder = Path(os.path.expandvars(settings.path)).expanduser()
        if "$" in str(folder) or not folder.is_absolute():
            raise BaguanError(f"`runtime.ssd.path` must be an absolute path on every node, and here is '{folder}'.")
        return folder / _NAME
    if root.is_local and _is_local_disk(Path(root.url)):
        return Path(root.url) / _NAME
    temporary = Path(tempfile.gettempdir())
    return temporary / f"{_NAME}-{os.getuid()}" if _is_local_disk(temporary) else None


def _budget_bytes(settings: SsdSettings, folder: Path) -> float:
    if settings.gb:
        return settings.gb * 1e9
    return (shutil.disk_usage(folder).free + sum(file.stat().st_size for file in folder.iterdir())) / 2


def stage_on_ssd(
    series: Sequence[Series], settings: SsdSettings, root: Folder, ranks: Ranks, reporter: Reporter
) -> SsdTier | None:
    """Every rank must call it, with the times of its whole node."""
    folder = tier_folder(settings, root)
    if ranks.sum(folder is None)[0] or folder is None:
        reporter.warn("No node-local disk was found, so every step decodes the archive. Set `runtime.ssd.path`.")
        return None
    # Others may use the same temporary folder.
    folder.mkdir(0o777 if settings.path else 0o700, parents=True, exist_ok=True)
    tier, state_bytes = SsdTier(folder / f"node-{ranks.node}"), series[0].state_bytes
    tier.path.mkdir(exist_ok=True)
    # The ranks of a node must agree, though the free space changes from one moment to the next.
    leads = ranks.rank % ranks.node_size == 0
    own_budget = _budget_bytes(settings, tier.path) if leads else 0
    budget = ranks.sum(*(own_budget * (node == ranks.node) for node in range(ranks.size // ranks.node_size)))[
        ranks.node
    ]
    chosen = staging_order([one for one in series if not one.held])[: int(budget // state_bytes)]
    reporter.info(
        f"Keeping {decimal(len(chosen) * state_bytes)} of states in {folder}, which you may delete later."
    )
    tier.reserve([one.digests(time) for one, time in chosen])
    if leads:
        tier.evict(state_bytes, budget)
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
