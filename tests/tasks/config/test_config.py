import re
from pathlib import Path

import pytest
import yaml

from baguan.storage.errors import BaguanError
from baguan.tasks.config.loading import _PRESETS, load_config
from baguan.tasks.config.schema import Config

CLEAN = """\
extends: small
root: work
variables: [t2m, z_500]
statics: [lsm]
fine: {source: files, paths: [fine]}
periods:
  train: 2020/2022
  validation: 2023
  test: [2024-03-01, 2024-05-01T06:00:00]
superres: {learning_rate: 0.001}
"""


def load(tmp_path, content, *changes):
    path = tmp_path / "run.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(str(path), changes)


def meaning(config):
    rest = config.model_dump(exclude={"variables", "statics", "periods"})
    return config.channels(), config.static_channels(), config.periods.parsed(), rest


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("2023", "'2023'").replace("2024-03-01", '"2024-03-01"').replace("T06:00:00", "T06"),
        CLEAN.replace("T06:00:00", "T08:00:00+02:00"),
        CLEAN.replace("t2m, z_500", "Z_500, T2M")
        .replace("lsm", "LSM")
        .replace("files", "Files")
        .replace("small", "Small"),
        CLEAN.replace("root", "Root").replace("train", "TRAIN"),
        CLEAN.replace("[fine]", "fine").replace("[lsm]", "lsm").replace("0.001", "1e-3"),
        CLEAN.replace("extends: small\n", "---\n# A comment, 0.1°\n"),
    ],
)
def test_the_same_run_however_the_file_was_saved(tmp_path, saved):
    assert meaning(load(tmp_path, saved)) == meaning(load(tmp_path, CLEAN))


def test_paths_start_at_the_file_that_holds_them_and_changes_at_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/base.yaml").write_text(CLEAN)
    monkeypatch.chdir(tmp_path / "base")
    config = load(tmp_path, "extends: base/base.yaml\nroot: mine\n", "scratch=a #b", "forecaster.rollout.steps=7")
    assert (config.root, config.fine.paths) == (str(tmp_path / "mine"), [str(tmp_path / "base/fine")])
    assert config.scratch == str(tmp_path / "base/a #b")
    assert (config.forecaster.rollout.steps, config.name) == (7, "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("forcaster.rollout.steps=1", "Did you mean `forecaster`"),
        ("forecaster.rollout.stpes=1", "`forecaster.rollout.stpes` is not a setting. Did you mean `steps`"),
        ("fine.path=x", "`fine.path` is not a setting. Did you mean `paths`"),
        ("fine.source=file", "Did you mean `files`"),
        ("superres.overrides.t2m.step=1", "`superres.overrides.t2m.step` is not a setting. Did you mean `steps`"),
        ("superres.overrides.tm2.steps=1", "not among `variables`"),
        ("periods.test=2022-12/2023-01", "`train` and `test` overlap in 2022-12-01T00/2022-12-31T23"),
        ("periods.superres=2023", "`superres` and `validation` overlap"),
        ("periods.synthetic=2024", "`synthetic` and `test` overlap"),
        ("periods.train=1900/1950", "1940"),
        ("periods.train=2020-02-30", "impossible date"),
        ("fine.area=40/0/50/10", "north above south"),
        ("forecaster.network.heads=5", "multiple of `heads`"),
        ("superres.steps=0", "may be 0 only with `superres.trunk_steps`"),
        ("forecaster.pretrain.batch=0", "greater than 0"),
        ("superres.steps", "KEY=VALUE"),
        ("root=ftp://host/x", "s3://"),
    ],
)
def test_a_mistake_is_named(tmp_path, change, message):
    with pytest.raises(BaguanError, match=message):
        load(tmp_path, CLEAN, change)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "root: other\n", "line 11.*`root` is given twice"),
        ("variables: [t2m\n", "not valid YAML"),
        ("", "keys and values"),
        ("extends: run.yaml\n", "extends itself"),
        ("# 0.1°\n".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    with pytest.raises(BaguanError, match=message):
        load(tmp_path, content)


def test_overrides_go_from_the_variable_to_the_channel(tmp_path):
    config = load(tmp_path, CLEAN, "variables=[z, t2m]", "superres.overrides={z: {steps: 1}, Z_500: {steps: 2}}")
    steps = {channel.name: config.superres.of(channel).steps for channel in config.channels()}
    assert (steps["z_850"], steps["z_500"], steps["t2m"]) == (1, 2, config.superres.steps)


def test_the_paper_preset_inherits_nothing_from_small():
    def keys(settings, prefix=""):
        if not isinstance(settings, dict):
            return {prefix}
        return {key for name, value in settings.items() for key in keys(value, f"{prefix}.{name}")}

    small, paper = (keys(yaml.safe_load((_PRESETS / f"{name}.yaml").read_bytes())) for name in ("small", "paper"))
    shared = (".baguan", ".for_baguan", ".evaluate.extremes", ".evaluate.pictured")
    assert {key for key in small if not key.startswith(shared)} <= paper


def test_the_reference_names_every_setting():
    reference, schema = (
        (Path(__file__).parents[3] / "docs/configuration.md").read_text(),
        Config.model_json_schema(),
    )
    del schema["$defs"]["UserCode"]  # A config names it by one string.
    keys = {key for model in (schema, *schema["$defs"].values()) for key in model["properties"]}
    assert [key for key in keys if not re.search(rf"[`.]{key}[`.]", reference)] == []
