"""Warnings that a run is learning nothing, from its steps' metrics. Each is given once."""

from collections.abc import Iterator

from rollmesh.config.resolve import RunConfig
from rollmesh.runs.jsonl import Record

# Fewer flat groups than this may be chance.
_GROUPS_TO_JUDGE = 4
# A model often learns to stop within a few steps, unless nearly every answer is cut off.
_MOSTLY, _STEPS_MOSTLY_CUT_OFF, _NEARLY_ALL = 0.5, 3, 0.9

_ERRORS = (
    "the {scorer} failed on {count} samples of this step, most often with: {cause}. "
    "See reward_error in the run's samples, and the workers' logs"
)
_UNSCORED = (
    "no sample of this step was scored, so the reward taught nothing; "
    "does the {scorer} return its score?"
)
_FLAT = (
    "the reward never varies: in each of {groups} groups all answers got the same reward "
    "(mean {mean:g}), so it gives no gradient. Read the answers with `rollmesh samples`, and try "
    "the reward on one with `rollmesh score`. If it is right, try partial credit, easier or "
    "harder prompts, or a higher sampling.temperature or sampling.group_size"
)
_CUT_OFF = (
    "{share:.0%} of the answers were cut off at sampling.max_new_tokens = {limit}. Raise it, ask "
    "for brevity in data.system_prompt, or set sampling.stop if the model never ends its answer"
)
_EPISODES_CUT_OFF = (
    "{share:.0%} of the episodes reached a limit of [agent], or their last turn was cut off at "
    "sampling.max_new_tokens = {limit}. `rollmesh samples` shows which"
)


class Advisor:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._given: set[str] = set()
        self._groups = 0
        self._has_varied = False
        self._steps_cut_off = 0

    def on_step(self, line: Record) -> list[str]:
        fresh = {text: facts for text, facts in self._findings(line) if text not in self._given}
        self._given.update(fresh)
        return [text.format(**facts) for text, facts in fresh.items()]

    def _findings(self, line: Record) -> Iterator[tuple[str, Record]]:
        config = self._config
        is_last = line["step"] == config.run.steps
        self._groups += config.run.groups_per_step
        self._has_varied |= line["flat_fraction"] != 1
        cut_off = line["truncated_fraction"]
        self._steps_cut_off = self._steps_cut_off + 1 if cut_off > _MOSTLY else 0

        if errors := line["reward_errors"]:
            scorer = "agent or the reward" if config.agent else "reward"
            yield _ERRORS, {"count": errors, "scorer": scorer, "cause": line.get("reward_error")}
        if line["unscored_fraction"] == 1:
            # A teacher's signal needs no score.
            if config.expects_scores:
                yield (
                    _UNSCORED,
                    {"scorer": "reward function" if config.training_reward else "agent"},
                )
        elif not self._has_varied and (self._groups >= _GROUPS_TO_JUDGE or is_last):
            yield _FLAT, {"groups": self._groups, "mean": line["reward"]}
        is_lasting = self._steps_cut_off >= min(_STEPS_MOSTLY_CUT_OFF, config.run.steps)
        if cut_off >= _NEARLY_ALL or is_lasting:
            text = _EPISODES_CUT_OFF if config.agent else _CUT_OFF
            yield text, {"share": cut_off, "limit": config.sampling.max_new_tokens}
