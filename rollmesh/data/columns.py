"""Where a row's prompt and label are. While a key has its default, the reward's style tells."""

from rollmesh.config.sections.data import LABEL_KEY, PROMPT_KEY, DataSection, SourceSection
from rollmesh.config.sections.reward import NO_REWARD
from rollmesh.data.example import ColumnSpec
from rollmesh.generation.settings import Reward

_OTHER_PROMPT_KEYS = {"areal": ("messages",), "slime": ("input", "messages")}
_VERL_LABEL = "reward_model.ground_truth"
# These systems have no fixed label column: their rewards pick columns by name.
_STYLES_WITHOUT_LABEL = {"trl", "areal", "slime"}


def column_spec(
    section: DataSection, source: SourceSection | None, training: Reward, scoring: Reward
) -> ColumnSpec:
    """An evaluation's rows are laid out as the training rows are, but `scoring` needs the label."""
    styles = sorted({call.style for call in (*training.calls, *scoring.calls)})
    prompt_keys = [PROMPT_KEY, *(key for s in styles for key in _OTHER_PROMPT_KEYS.get(s, ()))]
    label_keys = [_VERL_LABEL, LABEL_KEY] if "verl" in styles else [LABEL_KEY]
    if scoring.function == NO_REWARD or all(
        call.style in _STYLES_WITHOUT_LABEL for call in scoring.calls
    ):
        label_keys.append("")
    if section.prompt_key != PROMPT_KEY:
        prompt_keys = _listed(section.prompt_key)
    if section.label_key != LABEL_KEY:
        label_keys = _listed(section.label_key)
    if source:
        prompt_keys = _listed(source.prompt_key) or prompt_keys
        label_keys = _listed(source.label_key) or label_keys
    where = f"data.sources.{source.name}" if source else "data"
    return ColumnSpec(tuple(prompt_keys), tuple(label_keys), section.tools_key, where)


def _listed(keys: str | tuple[str, ...] | None) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys or ())
