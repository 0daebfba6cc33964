"""The report as one HTML page, which needs no script and no other file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from lowerdeck.backend import Buffer, Compilation
from lowerdeck.ir import Graph
from lowerdeck.quantize import LayerNoise
from lowerdeck.report.fallbacks import nodes_off_target
from lowerdeck.report.ports import format_bytes, format_port
from lowerdeck.report.profile import Profile
from lowerdeck.report.summary import Report
from lowerdeck.report.timeline import Timeline, buffers_in_order, timeline

_CHART_WIDTH, _CHART_HEIGHT = 1000, 160


@dataclass(frozen=True)
class MethodPage:
    """The measurements of one method that the HTML report shows."""

    name: str
    profile: Profile | str
    """The method's profile, or a message that says why it has none."""
    noise: Sequence[LayerNoise]


def html_report(compilation: Compilation, report: Report, pages: Sequence[MethodPage]) -> str:
    """Return the report as the text of an HTML page."""
    assert compilation.artifact
    module, planned = compilation.module, compilation.artifact.buffers
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lowerdeck.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": format_bytes,
        "port": format_port,
        "outline": _outline,
        "buffer_row": _buffer_row,
        "short": lambda source: source.rpartition("-packages/")[2],
    }
    methods = [
        {
            "page": page,
            "placement": _placement(compilation, module.methods[page.name].graph),
            "memory": timeline(planned or buffers_in_order(module.methods[page.name].graph)),
        }
        for page in pages
    ]
    return environment.get_template("page.html").render(
        report=report,
        methods=methods,
        is_planned=bool(planned),
        chart=(_CHART_WIDTH, _CHART_HEIGHT),
    )


def _placement(compilation: Compilation, graph: Graph) -> list[dict[str, object]]:
    """List the model's operators in running order, and whether each is wholly on the target."""
    refused = {node.origin.identity for node in nodes_off_target(compilation)}
    origins = {node.origin.identity: node.origin for node in graph.all_nodes()}
    return [{"origin": each, "is_on_target": key not in refused} for key, each in origins.items()]


def _outline(memory: Timeline) -> str:
    """Return the points of the memory chart's SVG polygon.

    Where several steps share a pixel, the pixel shows the highest.
    """
    totals = memory.bytes_by_step
    stride, peak = math.ceil(len(totals) / _CHART_WIDTH), max(*totals, 1)
    points = [(0.0, float(_CHART_HEIGHT))]
    for start in range(0, len(totals), stride):
        y = _CHART_HEIGHT * (1 - max(totals[start : start + stride]) / peak)
        edges = start, min(start + stride, len(totals))
        points += [(_CHART_WIDTH * step / len(totals), y) for step in edges]
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in (*points, (_CHART_WIDTH, _CHART_HEIGHT)))


def _buffer_row(buffer: Buffer) -> list[str]:
    """Return a buffer's type, and the operator, module and source line that produce its value."""
    value = buffer.value
    if value is None:
        return ["", "working memory", "", ""]
    type = value.type.with_ranges()
    if not value.producer:
        return [type, "state" if buffer.is_persistent else "input", value.name, ""]
    origin = value.producer.origin
    return [type, origin.op, origin.module, origin.source]
