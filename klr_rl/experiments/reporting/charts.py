"""The report's charts, drawn from the rows of its tables."""

import io
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from klr_rl.experiments.reporting.tables import RUN_COUNTS, format_cvar_label
from klr_rl.experiments.studies.results import Results, Row, group_by

# Okabe and Ito's colors, which survive color blindness. Peers are grey and dashed.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7B3294", "#8C6D31")
_PEER_STYLES = (("#111111", "--", "s"), ("#777777", "-.", "D"), ("#444444", ":", "^"))
_STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,  # A "$" in a user's label is text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#ebebeb",
    "axes.axisbelow": True,
    "svg.hashsalt": "klr",
}
Panel = Callable[[Axes], None]


class EnvCharts:
    """The charts of one environment. An agent looks the same in all of them."""

    def __init__(self, results: Results, env: str) -> None:
        self.tables = {
            name: [row for row in rows if row.get("env") == env]
            for name, rows in results.get_tables().items()
        }
        self.cvar = format_cvar_label(results)
        self.seconds = "CPU seconds" if results.study["clock"] == "cpu" else "Seconds"
        self.styles = _assign_styles(self.tables["agents"])
        self.labels = [
            row["agent"] + "".join(f" ({row[key]} {key})" for key in RUN_COUNTS if row[key])
            for row in self.tables["summary"]
        ]

    def render_all(self) -> Iterator[tuple[str, str]]:
        """Each chart's name and SVG."""
        by_steps = partial(self._draw_curves, "steps", "Steps")
        by_seconds = partial(self._draw_curves, "seconds", f"{self.seconds} of training")
        yield "tails", self._render_panels(self._draw_frontier, self._draw_distribution)
        yield "learning", self._render_panels(by_steps, by_seconds)
        sweeps = group_by(self.tables["robustness"], lambda row: row["parameter"])
        for name, rows in sweeps.items():
            panels = (partial(self._draw_sweep, rows, metric) for metric in ("mean", "cvar"))
            yield f"robustness to {name}", self._render_panels(*panels)

    def _render_panels(self, *panels: Panel) -> str:
        with mpl.rc_context(_STYLE):
            column_count = max(min(120 // (max(map(len, self.labels)) + 8), 4), 1)
            height = 3.7 + len(self.labels) / column_count / 4
            figure = Figure(figsize=(10, height), layout="constrained")
            for axes, panel in zip(figure.subplots(1, len(panels)), panels, strict=True):
                panel(axes)
                for axis in (axes.xaxis, axes.yaxis):  # A log scale's minor labels are mathtext.
                    axis.set_minor_formatter(NullFormatter())
            handles = [Line2D([], [], **style) for style in self.styles.values()]
            figure.legend(
                handles, self.labels, loc="outside lower center", ncols=column_count, frameon=False
            )
            svg = io.StringIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
        return svg.getvalue()

    def _draw_bands(self, axes: Axes, rows: list[Row], x: str, y: str) -> None:
        for agent, points in group_by(rows, lambda row: row["agent"]).items():
            style = self.styles[agent]
            x_values = [p[x] for p in points]
            middle, low, high = ([p[y + end] for p in points] for end in ("", "_low", "_high"))
            axes.plot(x_values, middle, markersize=3.5, **style)
            axes.fill_between(x_values, low, high, color=style["color"], alpha=0.12, linewidth=0)

    def _draw_curves(self, x: str, label: str, axes: Axes) -> None:
        rows = self.tables["curves"]
        self._draw_bands(axes, rows, x, "mean")
        for row in self.tables["summary"]:
            if all(point["agent"] != row["agent"] for point in rows):  # A fixed policy.
                axes.axhline(row["mean"], markersize=0, **self.styles[row["agent"]])
        axes.set(xlabel=label, ylabel="Mean return")
        if x == "seconds" and rows and max(r[x] for r in rows) > 30 * min(r[x] for r in rows):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if x == "steps" else "{x:g}")

    def _draw_sweep(self, rows: list[Row], metric: str, axes: Axes) -> None:
        if all(type(row["value"]) in (int, float) for row in rows):
            rows = sorted(rows, key=lambda row: row["value"])
        else:  # Booleans and mixed values are categories.
            rows = [row | {"value": str(row["value"])} for row in rows]
        self._draw_bands(axes, rows, "value", metric)
        label = "Mean return" if metric == "mean" else self.cvar
        axes.set(xlabel=rows[0]["parameter"], ylabel=label)

    def _draw_distribution(self, axes: Axes) -> None:
        for agent, rows in group_by(self.tables["distributions"], lambda row: row["agent"]).items():
            returns, fractions = ([row[key] for row in rows] for key in ("return", "share"))
            axes.plot(returns, fractions, markersize=0, **self.styles[agent])
        axes.set(xlabel="Return", ylabel="Episodes at or below it", yscale="log", ylim=(1e-3, 1.1))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))

    def _draw_frontier(self, axes: Axes) -> None:
        rows = {row["agent"]: row for row in self.tables["summary"]}
        for agent, row in rows.items():
            style = self.styles[agent]
            x, y = row["cvar"], row["mean"]
            axes.plot([row["cvar_low"], row["cvar_high"]], [y, y], color=style["color"], lw=1)
            axes.plot([x, x], [row["mean_low"], row["mean_high"]], color=style["color"], lw=1)
            axes.plot(x, y, markersize=7, **style)
        for family in group_by(self.tables["agents"], _get_family_key).values():
            points = [rows[agent["agent"]] for agent in _sort_by_lambda_s(family)]
            xs, ys = ([point[key] for point in points] for key in ("cvar", "mean"))
            axes.plot(xs, ys, color="#aaaaaa", linewidth=1, zorder=1)
        if exact := self.tables["frontier"]:
            xs, ys = ([point[key] for point in exact] for key in ("cvar", "mean"))
            axes.plot(xs, ys, "*-", color="black", linewidth=0.8, label="Exact frontier", zorder=3)
            axes.legend(frameon=False)
        axes.locator_params(axis="x", nbins=6)
        axes.set(xlabel=f"{self.cvar} (higher is safer)", ylabel="Mean return")


def _sort_by_lambda_s(agents: list[Row]) -> list[Row]:
    """Agents with a schedule are omitted."""
    weights = [(agent["settings"].get("lambda_s", 0), index) for index, agent in enumerate(agents)]
    return [agents[i] for _, i in sorted(w for w in weights if isinstance(w[0], int | float))]


def _get_family_key(agent: Row) -> str:
    others = {key: value for key, value in agent["settings"].items() if key != "lambda_s"}
    return repr((agent["algorithm"], sorted(others.items())))


def _assign_styles(agents: list[Row]) -> dict[str, dict[str, Any]]:
    peer_styles = itertools.cycle(_PEER_STYLES)
    agent_styles = itertools.cycle((color, "-", marker) for marker in "oPX" for color in _COLORS)
    styles = {}
    for agent in agents:
        color, line, marker = next(peer_styles if agent["peer"] else agent_styles)
        styles[agent["agent"]] = {"color": color, "linestyle": line, "marker": marker}
    return styles
