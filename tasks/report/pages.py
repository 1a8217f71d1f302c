"""HTML from the templates beside this file."""

from importlib import resources
from typing import Any

import jinja2

from baguan.tasks.report.numbers import BEST_CASE_NOTE


def render(template: str, **values: Any) -> bytes:
    loader = jinja2.FunctionLoader(
        lambda name: resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    )
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.get_template(template).render(best_case_note=BEST_CASE_NOTE, **values).encode()
