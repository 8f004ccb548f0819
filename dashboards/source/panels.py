"""The frame and the kinds of panel that the dashboards share."""

import itertools
import string
from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
AGENT = 'job=~"$job", instance=~"$instance"'
MODEL = f'{AGENT}, model=~"$model"'
FAILS = 'result="fail"'
# Steps of colour, each from a value upwards. None is minus infinity.
Steps = Sequence[tuple[float | None, str]]
ANY_IS_BAD: Steps = ((None, "green"), (1, "red"))
ANY_WARNS: Steps = ((None, "green"), (1, "orange"))
BELOW_ZERO_IS_BAD: Steps = ((None, "red"), (0, "green"))
_NO_DATA, _GREY = "no data", "gray"
# Below any value that a metric has.
_LEAST = -(2**53)


def of(metric: str, *more: str, scope: str = MODEL) -> str:
    return f"kvwatch_{metric}{{{', '.join([scope, *more])}}}"


def rate(metric: str, *more: str, scope: str = MODEL) -> str:
    return f"rate({of(metric, *more, scope=scope)}[$__rate_interval])"


def increase(metric: str, *more: str, scope: str = MODEL) -> str:
    return f"increase({of(metric, *more, scope=scope)}[$__rate_interval])"


def frame(
    name: str, description: str, rows: Mapping[str, Sequence], since: str = "now-3h"
) -> dashboard.Dashboard:
    board = (
        dashboard.Dashboard(f"kvwatch / {name}")
        .uid(f"kvwatch-{name.lower()}")
        .description(description)
        .tags(["kvwatch"])
        .timezone("utc")
        .time(since, "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("kvwatch")
            .type(model.DashboardLinkType.DASHBOARDS)
            .tags(["kvwatch"])
            .include_vars(True)
            .keep_time(True)
            .placement(None)
        )
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_variable("job", "kvwatch_agent_info"))
        .with_variable(_variable("instance", 'kvwatch_agent_info{job=~"$job"}'))
        .with_variable(_variable("model", of("model_disabled", scope=AGENT)))
        .annotations(_annotations())
    )
    ids = itertools.count(1)
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return board


def number(
    title: str, text: str, query: str, steps: Steps, unit: str = "none", width: int = 4
) -> stat.Panel:
    return (
        _panel(stat.Panel(), title, text, unit, [_query(query).instant()], width, 4)
        .thresholds(_thresholds(steps))
        .mappings([_no_data()])
        .color_mode(kinds.BigValueColorMode.BACKGROUND)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .no_value(_NO_DATA)
    )


def graph(
    title: str, text: str, unit: str, series: Mapping[str, str], width: int = 12
) -> timeseries.Panel:
    """`series` maps a legend to its query."""
    queries = [_query(query).range().legend_format(legend) for legend, query in series.items()]
    return (
        _panel(timeseries.Panel(), title, text, unit, queries, width, 8)
        .fill_opacity(8)
        .axis_soft_min(0)
        .show_points(kinds.VisibilityMode.NEVER)
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
        .legend(common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM))
    )


def states(
    title: str,
    text: str,
    legend: str,
    query: str,
    names: Sequence[tuple[str, str]],
    width: int = 12,
) -> statetimeline.Panel:
    """`names` gives the text and the colour of the values 0, 1 and so on."""
    results = {
        str(value): model.ValueMappingResult(text=name, color=colour, index=value)
        for value, (name, colour) in enumerate(names)
    }
    queries = [_query(query).range().legend_format(legend)]
    return (
        _panel(statetimeline.Panel(), title, text, "none", queries, width, 8)
        .mappings([model.ValueMap(options=results)])
        # With its default, thresholds, the panel would merge values across the mappings.
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(_GREY))
        .legend(common.VizLegendOptions().show_legend(False))
    )


def listing(
    title: str, text: str, columns: Mapping[str, tuple[str, str, Steps]], width: int = 24
) -> table.Panel:
    """`columns` maps a heading to its query, unit and colours. Equal labels make one row."""
    queries = [
        _query(query).instant().format(PromQueryFormat.TABLE) for query, *_ in columns.values()
    ]
    fields = [f"Value #{letter}" for letter in string.ascii_uppercase] if queries[1:] else ["Value"]
    names = dict(zip(fields, columns, strict=False))
    organize = {"excludeByName": {"Time": True}, "renameByName": names}
    panel = (
        _panel(table.Panel(), title, text, "none", queries, width, 8)
        .mappings([_no_data()])
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=organize))
    )
    for heading, (_, unit, steps) in columns.items():
        look = {
            "unit": unit,
            "thresholds": _thresholds(steps).build(),
            "custom.cellOptions": {"type": "color-background"},
        }
        panel.override_by_name(heading, [model.DynamicConfigValue(*item) for item in look.items()])
    return panel


def _panel(panel, title, text, unit, queries, width, height):
    for letter, query in zip(string.ascii_uppercase, queries, strict=False):
        panel.with_target(query.ref_id(letter))
    return (
        panel.title(title)
        .description(text)
        .unit(unit)
        .datasource(SOURCE)
        .span(width)
        .height(height)
    )


def _query(expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression)


def _thresholds(steps: Steps) -> dashboard.ThresholdsConfig:
    """Grafana gives a missing value the colour of the first step, so that one is grey."""
    coloured = [
        model.Threshold(value=_LEAST if value is None else value, color=colour)
        for value, colour in steps
    ]
    return (
        dashboard.ThresholdsConfig()
        .mode(model.ThresholdsMode.ABSOLUTE)
        .steps([model.Threshold(value=None, color=_GREY), *coloured])
    )


def _no_data() -> model.SpecialValueMap:
    return model.SpecialValueMap(
        options=model.DashboardSpecialValueMapOptions(
            match=model.SpecialValueMatch.NULL_AND_NAN,
            result=model.ValueMappingResult(text=_NO_DATA, color=_GREY),
        )
    )


def _variable(name: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(SOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(model.VariableOption(selected=True, text="All", value="$__all"))
    )


def _annotations() -> list[dashboard.AnnotationQuery]:
    posted = dashboard.AnnotationTarget().type("tags").tags(["kvwatch"]).limit(200).match_any(False)
    return [
        dashboard.AnnotationQuery()
        .name("Outages")
        .datasource(SOURCE)
        .icon_color("red")
        .placement(None)
        .expr(f"max by (model) ({of('model_disabled')}) == 1")
        .title_format("{{model}} was disabled")
        .step("15s"),
        dashboard.AnnotationQuery()
        .name("Disables and enables")
        .datasource(kinds.DataSourceRef(type_val="grafana", uid="-- Grafana --"))
        .icon_color("blue")
        .placement(None)
        .target(posted),
    ]
