"""The examples in the manual."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)


def example_file(name):
    return next(text for text in examples("architecture.md") if text.startswith(f"# {name}\n"))
