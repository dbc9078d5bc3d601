"""A group's episodes: each is one run of the agent, in a session of its own."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace

from prometheus_client import CollectorRegistry, Counter

from rollmesh.agents.pool import AgentPool
from rollmesh.agents.task import AgentTask
from rollmesh.config.agent_keys import DEFAULT_CONCURRENT
from rollmesh.config.resolve import RunConfig
from rollmesh.errors import Internal
from rollmesh.rewards.results import CallFailed, Score
from rollmesh.tasks import all_of, race
from rollmesh.telemetry.logs import fields
from rollmesh.v1 import generation_pb2 as pb
from rollmesh_rollout.grader import write_score
from rollmesh_rollout.sessions.server import SessionServer
from rollmesh_rollout.sessions.session import Session, Setting

log = logging.getLogger(__name__)

_OUTCOMES = ("returned", "limit", "timeout", "error")


@dataclass(frozen=True)
class Episode:
    # The row with its last turn comes last. None at all if the model sampled nothing.
    rows: list[pb.Sample]
    score: Score
    limit: str


class Episodes:
    def __init__(
        self, pool: AgentPool, server: SessionServer, registry: CollectorRegistry | None = None
    ) -> None:
        self.pool = pool
        self._server = server
        self._ended = Counter(
            "rollmesh_episodes", "Episodes, by how they ended", ["outcome"], registry=registry
        )
        self._turns = Counter("rollmesh_episode_turns", "Turns of episodes", registry=registry)
        for outcome in _OUTCOMES:
            self._ended.labels(outcome)

    async def run(self, setting: Setting, seeds: list[int]) -> list[pb.Sample]:
        """The rows of all episodes, in order. Each has the score that its agent gave, if any."""
        episodes = await all_of(*(self._run_one(setting, seed) for seed in seeds))
        if setting.order.is_training and not any(episode.rows for episode in episodes):
            raise Internal(episodes[0].score.error or _why_silent(episodes[0]))
        return await asyncio.to_thread(_samples, episodes, setting.order.is_training)

    async def _run_one(self, setting: Setting, seed: int) -> Episode:
        agent, order, session = setting.agent, setting.order, Session(setting, seed)
        failure, score = None, None
        async with self.pool.process(agent) as process:
            with self._server.open(session) as (url, key):
                tools = order.prompt.variables.get("tools") or []
                task = AgentTask(
                    url, key, order.prompt.messages, order.label, order.metadata, tools
                )
                try:
                    score = await race(process.run(task), session.until_stopped())
                except CallFailed as error:
                    failure = error
        session.require_no_failure()

        outcome, cause = "returned", ""
        if session.limit:
            # What an agent raises at a limit is only its way of ending.
            outcome = "timeout" if session.limit == "agent.timeout_s" else "limit"
            if score is None and order.reward is None:
                cause = f"agent {agent.function} reached {session.limit} before it gave a score"
        elif failure:
            outcome, cause = "error", f"agent {agent.function} failed: {failure}"
            log.warning("%s", cause, extra=fields(exception=failure.traceback))
        self._ended.labels(outcome).inc()
        self._turns.inc(session.turns)
        if cause:
            if agent.on_error == "fail":
                raise Internal(cause)
            score = Score(0.0 if agent.on_error == "zero" else None, error=cause)
        rows = await asyncio.to_thread(session.transcript.to_samples, order.sampling.temperature)
        return Episode(rows, score or Score(None), session.limit)


@asynccontextmanager
async def running_episodes(
    config: RunConfig, registry: CollectorRegistry | None = None
) -> AsyncIterator[Episodes]:
    """A worker without an agent opens no port, and refuses every request for one."""
    server = SessionServer(config.model.name)
    most = config.agent.max_concurrent if config.agent else DEFAULT_CONCURRENT
    async with (
        server.serving() if config.agents else nullcontext(),
        AgentPool(config.base_dir, most) as pool,
    ):
        await pool.load(config.agents)
        yield Episodes(pool, server, registry)


def _why_silent(episode: Episode) -> str:
    if episode.limit:
        return f"the episode reached {episode.limit} before its first turn"
    return "the agent never called the model at task.base_url"


def _samples(episodes: list[Episode], is_training: bool) -> list[pb.Sample]:
    samples = []
    for index, episode in enumerate(episodes):
        rows, score = episode.rows, episode.score
        if not (rows or is_training):
            # It has nothing to train on, but an evaluation counts it.
            rows = [pb.Sample(finish_reason=pb.FINISH_REASON_STOP, messages_json="[]")]
            if score.reward is None and not score.error:
                score = replace(score, error=_why_silent(episode))
        for row in rows:
            row.episode = index
            write_score(row, score)
            if episode.limit:
                row.finish_reason, row.episode_limit = pb.FINISH_REASON_LENGTH, episode.limit
        samples += rows
    return samples
