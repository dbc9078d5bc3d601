"""The keys of `[agent]`, and of an evaluation's agent."""

from pydantic import Field

from rollmesh.generation.agent import Agent
from rollmesh.generation.settings import OnError, Seconds
from rollmesh.limits import MAX_TURNS

NO_AGENT = "none"
DEFAULT_CONCURRENT = 128


class EvalAgentSection(Agent):
    max_turns: int = Field(default=16, ge=1, le=MAX_TURNS)
    timeout_s: Seconds = 600.0
    on_error: OnError = "lowest"


class AgentSection(EvalAgentSection):
    max_concurrent: int = Field(default=DEFAULT_CONCURRENT, ge=1, le=4096)


def agent_of_evaluation(
    own: EvalAgentSection | None, of_run: AgentSection | None
) -> EvalAgentSection | None:
    """The agent is part of the task, so an evaluation that names none runs the run's."""
    chosen = own or of_run
    if chosen is None or chosen.function == NO_AGENT:
        return None
    return EvalAgentSection(**chosen.model_dump(include=set(EvalAgentSection.model_fields)))
