"""report.html: one file with no script, which loads nothing."""

from __future__ import annotations

import base64
import hashlib
from collections import defaultdict
from importlib import resources

import jinja2

from autotune.objective.limits import SEARCH_SHARE
from autotune.objective.metrics import Amounts
from autotune.objective.resource_limits import show_amount
from autotune.report import wording
from autotune.report.choice import ChoiceReport
from autotune.report.html import charts as page_charts
from autotune.report.program import ProgramReport
from autotune.report.schema import Report
from autotune.targets.placement import Placement, percent


def render_program_page(report: ProgramReport) -> str:
    """Write the report of a program, which links to those of its models."""
    return _render("program.html", report=report)


def render_choice_page(report: ChoiceReport) -> str:
    """Write the report of a choice among targets, which links to those of its studies."""
    return _render("choice.html", report=report)


def render_page(report: Report) -> str:
    """Write the report as one page that needs no network."""
    on_front = {point.trial for point in report.front}
    measures = [page_charts.Measure.of(report, index) for index in range(len(report.objectives))]
    return _render(
        "page.html",
        report=report,
        headline=wording.headline(report),
        baseline_name=wording.baseline_name(report),
        charts={chart.__name__: chart(report) for chart in page_charts.CHARTS},
        measures=list(dict.fromkeys(measures)),
        search_share=SEARCH_SHARE,
        changes=sorted(report.changes, key=lambda change: -(change.worth or 0)),
        amounts=_amounts(report),
        front=[row for row in report.history if row.trial in on_front],
        placements=_placements(report),
        rejected=[row for row in report.history if row.status != "measured"],
        untried=_untried(report),
    )


def _render(template: str, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(words=wording, percent=percent, show_amount=show_amount)
    style = _source("page.css")
    # The page's policy allows this one style sheet and nothing else.
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    page = templates.get_template(template).render(values, style=style, style_hash=style_hash)
    return page.lstrip()


def _source(name: str) -> str:
    return (resources.files("autotune.report.html") / name).read_text("utf-8")


def _amounts(report: Report) -> dict[str, tuple[Amounts, ...]]:
    """Keep the confirmed amounts that mean something. Shares are shown with the placement."""
    amounts = report.confirmation.amounts if report.confirmation else {}
    return {
        metric: shapes
        for metric, shapes in amounts.items()
        if shapes and metric != wording.OFFLOAD and wording.is_real(report, metric)
    }


def _placements(report: Report) -> dict[str, Placement]:
    before = report.baseline_placement
    if not wording.has_own_champion(report):
        return {"Baseline": before} if before else {}
    if before is None or before == report.placement:
        return {"Champion": report.placement}
    return {"Baseline": before, "Champion": report.placement}


def _untried(report: Report) -> list[tuple[str, list[str]]]:
    """Group the knobs by their reason, the largest group first."""
    groups = defaultdict(list)
    for each in report.untried:
        groups[each.reason].append(each.knob)
    return sorted(groups.items(), key=lambda group: -len(group[1]))
