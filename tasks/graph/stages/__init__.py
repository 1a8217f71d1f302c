"""A module for each stage, by its name. The forecaster's stages share `training`.

`waves(pipeline, stage)` gives the stage's jobs in groups, each of which needs only the groups before it. An
optional `check(pipeline, stage, reporter)` raises, before a run's first long step, for what would stop the stage.
"""
