"""Starting one model from the weights of another, which may lack some of its channels."""

from collections.abc import Sequence

import safetensors.torch
import torch

from baguan.models.forecaster import Forecaster
from baguan.storage.errors import BaguanError
from baguan.storage.variables import Channel
from baguan.tasks.model.files import WEIGHTS, Description, Stored, input_groups, input_names
from baguan.tasks.model.settings import Architecture

_BY_INPUT = tuple(f"network.embedding.{name}" for name in ("patch_weight", "patch_bias", "channel_embedding"))
_GROUPS, _DECODER = "network.embedding.within_groups", ("network.decoder.", "network.head.")
_BY_OUTPUT = ("network.head.weight", "mean", "std", "scale", "change_std", "synthetic_offset")
_STEM, _LEARNED = "network.stem.weight", ("network.", *_BY_OUTPUT)
# A new input starts quietly, so that it does not upset what was learned.
_NEW_INPUT_SCALE = 0.1


def _named_groups(
    architecture: Architecture, channels: Sequence[Channel], statics: Sequence[str]
) -> list[set[str]]:
    names = input_names(architecture, channels, statics)
    inputs = [channel for channel in channels if not channel.variable.output_only]
    return [{names[index] for index in group} for group in input_groups(architecture, inputs, len(statics))]


@torch.no_grad()
def inherit(model: Forecaster, architecture: Architecture, channels: Sequence[Channel], source: Stored) -> None:
    """Overwrite a fresh model with all that applies of a stored one on the same grid, with the same statics.

    A model with another task passes on its encoder only. Otherwise its normalisation is kept too.
    """
    about, theirs, ours = Description.of(source), safetensors.torch.load(source.read(WEIGHTS)), model.state_dict()
    same_task = about.architecture.role == architecture.role

    old_inputs, inputs = (
        input_names(about.architecture, about.channels, about.statics),
        input_names(architecture, channels, about.statics),
    )
    old_outputs, outputs = [channel.name for channel in about.channels], [channel.name for channel in channels]
    if architecture.network.custom:
        if (old_inputs, old_outputs) != (inputs, outputs):
            raise BaguanError(
                "Nothing can be added to the inputs or outputs of a `custom` network. Drop `start_from`."
            )
        model.load_state_dict(ours | {key: value for key, value in theirs.items() if key.startswith(_LEARNED)})
        return

    def by_name(key: str, old: Sequence[str], new: Sequence[str]) -> None:
        rows = ours[key].unflatten(0, (len(new), -1))
        rows[[new.index(name) for name in old]] = theirs.pop(key).unflatten(0, (len(old), -1)).to(rows.device)

    if architecture.network.stem:
        ours[_STEM].mul_(_NEW_INPUT_SCALE)
        ours[_STEM][:, [inputs.index(name) for name in old_inputs]] = theirs.pop(_STEM).to(ours[_STEM].device)
    else:
        ours[_BY_INPUT[0]].mul_(_NEW_INPUT_SCALE)
        for key in _BY_INPUT:
            by_name(key, old_inputs, inputs)
    for key in _BY_OUTPUT:
        if same_task and key in theirs:
            by_name(key, old_outputs, outputs)
    old_groups = _named_groups(about.architecture, about.channels, about.statics)
    for new, names in enumerate(_named_groups(architecture, channels, about.statics)):
        old = max(range(len(old_groups)), key=lambda i: len(names & old_groups[i]) / len(names | old_groups[i]))
        for key in (key for key in ours if key.startswith(f"{_GROUPS}.{new}.") and names & old_groups[old]):
            ours[key].copy_(theirs[key.replace(f".{new}.", f".{old}.", 1)])
    for key, value in theirs.items():
        if key.startswith("network.") and not key.startswith((_GROUPS, *(() if same_task else _DECODER))):
            ours[key].copy_(value)
