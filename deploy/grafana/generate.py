"""Writes the dashboards' JSON: `make dashboards`."""

import json
import re
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

SOURCE = options.DataSourceRef(type_val="prometheus", uid="$source")
SHARE = "percentunit"


def query(expression: str, legend: str) -> prometheus.Dataquery:
    """Every metric in the expression is narrowed to the chosen mesh."""

    def narrow(match: re.Match[str]) -> str:
        return f'{match[1]}{{{match[2] + ", " if match[2] else ""}mesh=~"$mesh"}}'

    narrowed = re.sub(r"\b(rollmesh_\w+)(?:\{([^}]*)\})?", narrow, expression)
    return prometheus.Dataquery().expr(narrowed).legend_format(legend)


def rate(selector: str, by: str = "") -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({selector}[$__rate_interval]))"


def quantile(share: float, name: str, by: str = "", where: str = "") -> str:
    buckets = rate(f"{name}_bucket{where}", ", ".join(filter(None, ["le", by])))
    return f"histogram_quantile({share}, {buckets})"


def mean(name: str, by: str = "") -> str:
    return f"{rate(f'{name}_sum', by)} / {rate(f'{name}_count', by)}"


def graph(
    title: str, about: str, series: dict[str, str], unit: str = "short", *, stacked: bool = False
) -> timeseries.Panel:
    """`series` has an expression for each legend."""
    panel = timeseries.Panel().title(title).description(about).datasource(SOURCE)
    panel.unit(unit).span(8).height(8)
    panel.legend(
        common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    )
    if stacked:
        panel.fill_opacity(60).stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    for index, (legend, expression) in enumerate(series.items()):
        panel.with_target(query(expression, legend).ref_id(chr(ord("A") + index)))
    return panel


def headline(title: str, expression: str, unit: str = "short", name: str = "") -> stat.Panel:
    """The newest value or, with `name`, that label of the series."""
    panel = stat.Panel().title(title).datasource(SOURCE).unit(unit).span(6).height(4)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.color_mode(options.BigValueColorMode.NONE).graph_mode(options.BigValueGraphMode.NONE)
    target = query(expression, name).ref_id("A")
    if name:
        panel.text_mode(options.BigValueTextMode.NAME)
        target.instant()
    return panel.with_target(target)


def board(uid: str, title: str, panels: list[stat.Panel | timeseries.Panel]) -> dashboard.Dashboard:
    meshes = dashboard.QueryVariable("mesh").datasource(SOURCE)
    meshes.query("label_values(rollmesh_published_version, mesh)")
    meshes.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).include_all(True).all_value(".*")
    others = dashboard.DashboardLink("rollmesh").type(models.DashboardLinkType.DASHBOARDS)
    built = (
        dashboard.Dashboard(f"rollmesh: {title}")
        .uid(f"rollmesh-{uid}")
        .tags(["rollmesh"])
        .refresh("10s")
        .time("now-15m", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.tags(["rollmesh"]).keep_time(True).include_vars(True))
        .with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
        .with_variable(meshes)
    )
    for number, panel in enumerate(panels, start=1):
        built.with_panel(panel.id(number))
    return built


def learning() -> dashboard.Dashboard:
    calls, age = "rollmesh_reward_calls_total", "rollmesh_sample_age_steps"
    failed_calls = rate(calls + '{outcome!="ok"}', "function")
    panels = [
        headline("Phase", "rollmesh_run_phase == 1", name="{{phase}}"),
        headline("Step", "max(rollmesh_published_version)"),
        headline("Done", "max(rollmesh_published_version / rollmesh_final_version)", SHARE),
        headline("Reward", "avg(rollmesh_reward_mean)"),
        graph(
            "Reward",
            "Of the last step, before filtering.",
            {
                "mean": "rollmesh_reward_mean",
                "deviation": "rollmesh_reward_deviation",
                "{{component}}": "rollmesh_reward_component_mean",
            },
        ),
        graph(
            "Evaluations",
            "The newest result of each. If reward rises and these do not, read the samples.",
            {"{{evaluation}}": "rollmesh_evaluation_reward"},
        ),
        graph(
            "Samples that teach little",
            "A flat group gives no gradient, and a cut-off answer is rarely scored fairly.",
            {
                "flat groups": "rollmesh_flat_groups_ratio",
                "cut off": "rollmesh_truncated_samples_ratio",
                "unscored": "rollmesh_unscored_samples_ratio",
            },
            SHARE,
        ),
        graph("Answer length", "In tokens.", {"mean": "rollmesh_response_length_tokens"}),
        graph(
            "Entropy",
            "In nats. Near 0, the policy has stopped exploring.",
            {"entropy": "rollmesh_entropy"},
        ),
        graph(
            "Support size",
            "The tokens that the sampler could draw from. Empty when the sampling mask is off.",
            {"mean": "rollmesh_support_size_tokens"},
        ),
        graph(
            "Log-probability gap and KL",
            "In nats. The gap is rounding for fresh samples, and grows with their age.",
            {"gap": "rollmesh_logprob_gap", "KL against the {{against}}": "rollmesh_kl"},
        ),
        graph(
            "Age of trained samples",
            "In steps. It never passes staleness.max_staleness.",
            {"mean": mean(age), "99th percentile": f"ceil({quantile(0.99, age)})"},
        ),
        graph("Gradient norm", "Before clipping.", {"norm": "rollmesh_gradient_norm"}),
        graph("Learning rate", "Of the last step.", {"rate": "rollmesh_learning_rate"}, "sci"),
        graph(
            "Failed reward calls",
            "Errors and timeouts, retries included.",
            {"{{function}}": f"{failed_calls} / {rate(calls, 'function')}"},
            SHARE,
        ),
        graph(
            "How groups end",
            "Groups a second. Anything but trained is sampling that taught nothing.",
            {"{{outcome}}": rate("rollmesh_capacity_tokens_ended_total", "outcome")},
            stacked=True,
        ),
    ]
    return board("learning", "is it learning?", panels)


def time_spent() -> dashboard.Dashboard:
    rpcs, sync = "rollmesh_rpc_calls_total", "rollmesh_weight_sync_duration_seconds"
    good_rpcs = rate(rpcs + '{code="OK"}', "method")
    all_rpcs = rate(rpcs, "method")
    # These last as long as what they wait for.
    quick = '{method!~".*/(WatchVersion|Acquire|ClaimBatch|Generate|GenerateStream)"}'
    group = "rollmesh_group_duration_seconds"
    panels = [
        headline("Waiting for", "rollmesh_waiting_for == 1", name="{{cause}}"),
        headline("Step time", "avg(rollmesh_step_duration_seconds)", "s"),
        headline("Tokens a second", rate("rollmesh_sampled_tokens_total")),
        headline("Workers", "sum(rollmesh_workers)"),
        graph(
            "The trainer's time",
            "Much idle time means that sampling or rewards are the limit. Held is evaluation.",
            {"{{phase}}": rate("rollmesh_trainer_seconds_total", "phase")},
            SHARE,
            stacked=True,
        ),
        graph(
            "Workers' idle time",
            "The share of time in which an engine had nothing to sample.",
            {"{{instance}}": rate('rollmesh_worker_seconds_total{phase="idle"}', "instance")},
            SHARE,
        ),
        graph(
            "What the next step waits for",
            "As `rollmesh status` says it.",
            {"{{cause}}": "avg by (cause) (avg_over_time(rollmesh_waiting_for[$__rate_interval]))"},
            SHARE,
            stacked=True,
        ),
        graph(
            "Capacity tokens",
            "Leased groups are being generated, committed ones wait, and claimed ones are trained.",
            {"{{state}}": "sum by (state) (rollmesh_capacity_tokens)"},
            stacked=True,
        ),
        graph(
            "Why admission is closed",
            "With idle workers, raise staleness.lookahead or staleness.max_concurrent_groups.",
            {
                "{{reason}}": "avg by (reason) "
                "(avg_over_time(rollmesh_admission_closed[$__rate_interval]))"
            },
            SHARE,
            stacked=True,
        ),
        graph(
            "Groups in the workers",
            "By what they wait for.",
            {"{{stage}}": "sum by (stage) (rollmesh_worker_groups)"},
            stacked=True,
        ),
        graph(
            "Tokens a second",
            "Sampled by each worker, and computed by the trainer.",
            {
                "{{instance}}": rate("rollmesh_sampled_tokens_total", "instance"),
                "trainer": rate("rollmesh_trained_tokens_total"),
            },
        ),
        graph(
            "Queue depth",
            "Groups that wait for their first token, in each worker.",
            {"{{instance}}": 'rollmesh_worker_groups{stage="queued"}'},
        ),
        graph(
            "Group and evaluation time",
            "A long tail of groups makes stragglers.",
            {
                "median group": quantile(0.5, group),
                "99th percentile": quantile(0.99, group),
                "evaluation {{evaluation}}": "rollmesh_evaluation_duration_seconds",
            },
            "s",
        ),
        graph(
            "Weight sync time",
            "To fetch, verify and load one version.",
            {"{{transport}}": mean(sync, "transport")},
            "s",
        ),
        graph(
            "Weight traffic",
            "Into all workers.",
            {"{{transport}}": rate("rollmesh_weight_sync_bytes_total", "transport")},
            "Bps",
        ),
        graph(
            "Version lag",
            "The published version less the worker's.",
            {"{{instance}}": "rollmesh_worker_version_lag"},
        ),
        graph(
            "Reward latency",
            "The 95th percentile of a call, without its time in the queue.",
            {"{{function}}": quantile(0.95, "rollmesh_reward_duration_seconds", "function")},
            "s",
        ),
        graph("RPC rate", "Calls that ended.", {"{{method}}": all_rpcs}, "reqps"),
        graph(
            "RPC errors",
            "The share of calls that did not end with OK.",
            {"{{method}}": f"1 - ({good_rpcs} or 0 * {all_rpcs}) / {all_rpcs}"},
            SHARE,
        ),
        graph(
            "RPC latency",
            "The 95th percentile, for the calls that should be quick.",
            {"{{method}}": quantile(0.95, "rollmesh_rpc_duration_seconds", "method", quick)},
            "s",
        ),
        graph(
            "Memory",
            "Resident in each service's main process.",
            {"{{job}} {{instance}}": "rollmesh_process_resident_memory_bytes"},
            "bytes",
        ),
        graph(
            "Cores in use",
            "By each service's main process.",
            {"{{job}}": rate("rollmesh_process_cpu_seconds_total", "job")},
            stacked=True,
        ),
    ]
    return board("time", "where does the time go?", panels)


if __name__ == "__main__":
    for name, builder in (("learning", learning()), ("time", time_spent())):
        content = json.dumps(builder.build(), cls=JSONEncoder, indent=2, sort_keys=True)
        Path(sys.argv[1], f"{name}.json").write_text(content + "\n")
