"""For each variable, whether the forecaster beats the best of its baselines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from baguan.tasks.report.numbers import rounded
from baguan.tasks.verify.past import OPERATIONAL

_LEADS = (6, 24, 72)


class Verdict(NamedTuple):
    """`outcome` is `better` if all leads significantly are, `worse` if any is, and otherwise empty."""

    variable: str
    text: str
    outcome: str


def _judged(differences: pd.DataFrame) -> str:
    """With a boundary from analyses, the forecaster would be held against baselines that had no such help."""
    return OPERATIONAL if (differences.model == OPERATIONAL).any() else "forecaster"


def heading(differences: pd.DataFrame) -> str:
    driven = " with past forecasts at its boundary" * (_judged(differences) == OPERATIONAL)
    return f"The forecaster{driven} against the best baseline, by RMSE"


def verdicts(scores: pd.DataFrame, differences: pd.DataFrame, baselines: Sequence[str]) -> Iterator[Verdict]:
    """Persistence and climatology count among the `baselines`."""
    wanted = (
        (differences.model == _judged(differences)) & (differences.metric == "rmse") & (differences.region == "all")
    )
    own = differences[wanted & differences.reference.isin([*baselines, "persistence", "climatology"])]
    rmse = (
        scores[(scores.metric == "rmse") & (scores.region == "all")]
        .set_index(["model", "variable", "lead_hours"])
        .value
    )
    for variable, rows in own.groupby("variable", sort=False):
        shown = rows[rows.lead_hours.isin([*_LEADS, min(rows.lead_hours.max(), _LEADS[-1])])]
        best = (
            shown.sort_values("difference", kind="stable")
            .drop_duplicates("lead_hours", keep="last")
            .sort_values("lead_hours")
        )
        parts = []
        for row in best.to_dict("records"):
            theirs, apart = rmse[row["reference"], variable, row["lead_hours"]], row["difference"]
            size = (
                f"{abs(apart) / theirs:.0%}"
                if abs(apart) < 10 * theirs
                else f"{rounded(abs(apart))} {row['units']}"
            )
            sure = "significant" if row["high"] < 0 or row["low"] > 0 else "not significant"
            sure = "too few starts to tell" if pd.isna(row["low"]) else sure
            parts.append(
                f"{row['lead_hours']} h: {size} {'better' if apart < 0 else 'worse'} than {row['reference']} "
                f"({sure})"
            )
        outcome = "worse" if (best.low > 0).any() else "better" if (best.high < 0).all() else ""
        yield Verdict(str(variable), "; ".join(parts), outcome)
