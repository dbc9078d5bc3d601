"""What may differ between a run and its resumption."""

from rollmesh.config.resolve import RunConfig
from rollmesh.errors import InputError

# Nothing here changes what a journaled step computes, or which prompt a slot stands for.
# The ledger has limits of its own on steps, groups_per_step and max_staleness.
MAY_CHANGE = (
    "run.steps",
    "run.groups_per_step",
    "run.report_to",
    "reward.timeout_s",
    "reward.retries",
    "reward.on_error",
    "reward.env",
    "reward.max_concurrent",
    "agent.timeout_s",
    "agent.on_error",
    "agent.env",
    "agent.max_concurrent",
    "staleness.max_staleness",
    "staleness.lookahead",
    "staleness.max_concurrent_groups",
    "staleness.lease_s",
    "staleness.group_timeout_s",
    "staleness.max_attempts",
    "staleness.max_fruitless_groups",
    "teacher.url",
    "rollout",
    "trainer",
    "weights",
    "security",
    "eval",
)
# These say where things lie, and a project's folder may move. The rows' digest guards them.
_LOCATIONS = ("base_dir", "model.source", "data.path", "data.folder", "teacher.source")
# These follow from other keys, which are the ones to name.
_DERIVED = ("algorithm.skips_flat_groups", "algorithm.trains_unscored")


def require_resumable(before: RunConfig, now: RunConfig) -> None:
    old, new = _flatten(before), _flatten(now)
    for table, keys in before:
        if (keys is None) != (dict(now)[table] is None):
            raise InputError(f"a resume may neither add nor remove [{table}]")
    exempt = MAY_CHANGE + _LOCATIONS + _DERIVED
    for key, value in new.items():
        if value != old[key] and {key, key.split(".")[0]}.isdisjoint(exempt):
            raise InputError(
                f"{key} was {old[key]!r} and is now {value!r}, but it may not change on a "
                f"resume; start again in another --run-dir. These may: {', '.join(MAY_CHANGE)}"
            )


def _flatten(config: RunConfig) -> dict[str, object]:
    flat: dict[str, object] = {}
    for section, values in config.model_dump().items():
        if isinstance(values, dict):
            flat |= {f"{section}.{key}": value for key, value in values.items()}
        else:
            flat[section] = values
    sources = config.data.sources if config.data else ()
    # The names come first: when they differ, the keys below do too.
    flat["data.sources"] = [source.name for source in sources]
    for source in sources:
        settings = source.model_dump(exclude={"path"})
        flat |= {f"data.sources.{source.name}.{key}": value for key, value in settings.items()}
    return flat
