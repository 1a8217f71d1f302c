"""Super-resolution's tiles, when many are cut from each coarse state."""

from collections import Counter

import numpy as np
import pytest
import tiny

from baguan.storage.series import Series
from baguan.tasks.superres.lanes import Lanes

LANES = "superres={tiles_per_state: 3, steps: 12}"


@pytest.mark.parametrize(("tiles", "batch"), [(64, 32), (8, 16), (5, 3)])
def test_each_state_gives_its_tiles_and_all_times_come(tiles, batch):
    lanes = Lanes(Series(None, [], np.arange(0, 60, 6)), tiles, batch, seed=0)
    steps = [[lanes.state(step, slot) for slot in range(batch)] for step in range(400)]
    counts = Counter(state for step in steps for state in step)
    assert max(counts.values()) == tiles and sum(count < tiles for count in counts.values()) <= 16
    assert len({state.time for state in counts}) == 10 and len(set(steps[7])) >= min(8, batch)
    resumed = Lanes(Series(None, [], np.arange(0, 60, 6)), tiles, batch, seed=0)
    assert [resumed.state(200, slot).time for slot in range(batch)] == [state.time for state in steps[200]]


def test_the_model_is_the_same_from_memory_or_the_archive_and_after_a_kill(finished):
    (job := finished.pipeline(LANES).recipe.superres[1]).run(tiny.Recorder())
    expected = job.output.read("model.safetensors")
    job.output.folder.delete_all()
    job = finished.pipeline(LANES, "runtime={memory_gb: 0, checkpoint_seconds: 0}").recipe.superres[1]
    with pytest.raises(tiny.Stop):
        job.run(tiny.StopAt(5))
    job.run(reporter := tiny.Recorder())
    assert "Resumed at step 5 of 12." in reporter.messages and job.output.read("model.safetensors") == expected
