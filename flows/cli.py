"""The `baguan` command. Heavy libraries are imported by the command that needs them, so help is quick."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from baguan.storage.errors import BaguanError
from baguan.tasks.stages import Stage

if TYPE_CHECKING:
    from baguan.flows.pipeline import Pipeline

app = typer.Typer(
    help="High-resolution weather forecasting: from raw analyses to a trained model and its scores.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset's name.")]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as superres.steps=100. Repeatable."),
]


def _pipeline(config: str, changes: list[str] | None, read_only: bool = False) -> "Pipeline":
    from baguan.flows.loading import load_config
    from baguan.flows.pipeline import Pipeline

    return Pipeline(load_config(config, changes or ()), read_only=read_only)


@app.command()
def run(
    config: ConfigName,
    until: Annotated[Stage | None, typer.Option(case_sensitive=False, help="Stop after this stage.")] = None,
    changes: Changes = None,
) -> None:
    """Run the pipeline. What is done is kept, and what was interrupted continues."""
    # The terminal has its own account of the run; Prefect's log still reaches its server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from baguan.flows.terminal import Terminal

    pipeline, terminal = _pipeline(config, changes), Terminal()
    with terminal.working_on("checking the sources"):
        pipeline.check(until, terminal)

    from baguan.flows.run import PipelineRun
    from baguan.flows.server import prefect_server
    from baguan.tasks.verify.stage import read_scores

    with prefect_server():
        PipelineRun(pipeline, terminal).as_flow(until)
    if until in (None, Stage.EVALUATE, Stage.REPORT):
        terminal.show_scores(read_scores(pipeline.scorecard))
    terminal.show_outputs(pipeline.outputs(until))


@app.command()
def plan(
    config: ConfigName,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    changes: Changes = None,
) -> None:
    """Show which tasks are done, partial or pending, and where the outputs are. Writes nothing."""
    from baguan.flows.terminal import Terminal

    planned = _pipeline(config, changes, read_only=True).plan()
    if as_json:
        print(json.dumps(planned, indent=2))
    else:
        Terminal().show_plan(planned)


@app.command()
def forecast(
    config: ConfigName,
    init: Annotated[str, typer.Option(help="The start in UTC, such as 2024-03-01T00.")],
    out: Annotated[Path, typer.Option(help="A .nc file or a .zarr folder.")],
    lead: Annotated[str, typer.Option(help="How far ahead, such as 72h or 3d.")] = "72h",
    changes: Changes = None,
) -> None:
    """Forecast from the fine analysis at one time, with the config's finished model."""
    from baguan.flows.forecast import make_forecast
    from baguan.flows.terminal import Terminal

    pipeline, terminal = _pipeline(config, changes), Terminal()
    with terminal.working_on("forecast"):
        make_forecast(pipeline, init, lead, out, terminal)
    print(out.resolve())


def main() -> None:
    try:
        app()
    except (BaguanError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
