"""Sessions in the test's own process, and a tiny model that has learnt to call a tool."""

import asyncio
import json
import random
import shutil
from contextlib import asynccontextmanager
from string import ascii_lowercase

import openai
import torch
import transformers as tf

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.generation.agent import Agent
from rollmesh.v1 import FinishReason, Group, WeightsId
from rollmesh_rollout.engines.base import Chunk
from rollmesh_rollout.engines.stop_conditions import finish_reason
from rollmesh_rollout.openai_api.server import SessionServer
from rollmesh_rollout.openai_api.session import EpisodeContext, Session
from rollmesh_rollout.request import ParsedRequest, Prompt
from rollmesh_trainer.batching.sequence import TrainSequence
from rollmesh_trainer.ingest.validation import check_content
from tests.support.engines import sampling, supports_of
from tests.support.models import make_tokenizer
from tests.support.training import naive_terms, trainer

# Like Qwen3's: a newline follows the end token, results in a row share a turn of the user's, and
# only the last message keeps its reasoning.
TEMPLATE = (
    "{% if tools %}{% for t in tools %}{{ t.function.name }};{% endfor %}{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if loop.previtem.role != 'tool' %}<tag>user{% endif %}"
    "{{ '\\n<tool_response>' + m.content + '</tool_response>' }}"
    "{% if loop.last or loop.nextitem.role != 'tool' %}{{ '<end>\\n' }}{% endif %}"
    "{% else %}<tag>{{ m.role + '\\n' }}"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ '<end>\\n' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '<tag>assistant\\n' }}{% endif %}"
)
_CALL_START, _CALL_END = '{"name": "look_up", "arguments": {"key": "', '"}}'
_TAGS = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
QUESTION = [{"role": "user", "content": "go"}]
MASKED = {"top_k": 12, "top_p": 0.9, "temperature": 0.7}


def user(text):
    return {"role": "user", "content": text}


def all_ids(row):
    return [*row.prompt_token_ids, *row.token_ids]


def call_text(key):
    return f"<tool_call>{_CALL_START}{key}{_CALL_END}</tool_call>"


def chat_folder(tiny, kind="llama", template=TEMPLATE):
    """A random model, with a template for tools. Long pieces are single tokens."""
    base = tiny.folder(kind)
    folder = base.with_name(f"{base.name}-chat-{hash(template)}")
    if not folder.exists():
        shutil.copytree(base, folder)
        tokenizer = make_tokenizer(template)
        tokenizer.add_tokens([*_TAGS, _CALL_START, _CALL_END, "look_up", "assistant", "user"])
        tokenizer.save_pretrained(folder)
    return folder


def caller_folder(tiny, kind="llama"):
    """It thinks and calls `look_up` until a result is "!", and then answers. Letters are random."""
    folder = tiny.folder(kind).with_name(f"{kind}-caller")
    if not folder.exists():
        shutil.copytree(chat_folder(tiny, kind), folder)
        tokenizer, model, rng = Tokenizer(str(folder)), tiny.reference(kind), random.Random(0)

        def episode():
            a, b, c, d, e, f = ("".join(rng.choices(ascii_lowercase[:8], k=2)) for _ in range(6))
            text = tokenizer.render(QUESTION, {"tools": TOOLS})
            for thought, key, result in ((a, b, "?"), (c, d, "!")):
                text += f"<think>{thought}</think>{call_text(key)}<end>\n<tag>user\n"
                text += f"<tool_response>{result}</tool_response><end>\n<tag>assistant\n"
            return tokenizer.encode(f"{text}<think>{e}</think>{f}<end>")

        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(200):
            ids = torch.tensor([episode() for _ in range(4)])
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
    return folder


class Script:
    """An engine that says what it is told to, a token at a time, under the engines' stop rule."""

    def __init__(self, tokenizer, replies):
        self._tokenizer = tokenizer
        self._replies = iter(replies)
        self.requests = []

    async def generate(self, prompt, seeds, settings, record_supports, **_):
        self.requests.append((list(prompt), settings))
        reply, answer = next(self._replies), []
        if isinstance(reply, Exception):
            raise reply
        for token in self._tokenizer.encode(f"{reply}<end>")[1:] if type(reply) is str else reply:
            answer.append(token)
            reason = finish_reason(answer, settings, self._tokenizer)
            supports = [torch.tensor([token]).numpy()] * record_supports
            yield [Chunk(0, [token], [-0.5], supports, WeightsId(), reason)]
            if reason:
                return


def setting_for(engine, tokenizer, *, training=True, draw=MASKED, experts=False, **agent):
    settings = sampling(**{"max_new_tokens": 100} | draw)
    limits = Agent(**{"function": "agent.py:run", "max_turns": 16, "on_error": "unscored"} | agent)
    prompt = Prompt([0], QUESTION, {}, "go")
    masked = training and bool(settings.truncations)
    order = ParsedRequest(training, prompt, None, {}, settings, 0, masked, None, limits)
    return EpisodeContext(engine, tokenizer, order, limits, experts, lambda _: None)


@asynccontextmanager
async def open_session(setting, seed=0):
    """The session, and the official client on it."""
    server, session = SessionServer("tiny"), Session(setting, seed)
    async with server.serving():
        with server.open(session) as (url, key):
            http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
            async with openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http) as client:
                yield session, client


async def ask(client, messages=QUESTION, **parameters):
    reply = await client.chat.completions.create(model="any", messages=messages, **parameters)
    return reply.choices[0]


def with_results(messages, reply, *results):
    calls = zip(reply.tool_calls, results, strict=True)
    answers = [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in calls]
    return [*messages, reply.model_dump(exclude_none=True), *answers]


def rows_of(session, temperature=MASKED["temperature"]):
    """They are held to all that the trainer asks of a sample."""
    rows = session.trajectory.to_samples(temperature)
    group = Group(samples=rows)
    group.mask.mode = 2 if rows and rows[0].HasField("supports") else 1
    check_content(group, 288, 512)
    return rows


def sampled_text(tokenizer, row):
    return tokenizer.decode(
        [t for t, kept in zip(row.token_ids, row.loss_mask, strict=True) if kept]
    )


async def three_turns(setting, seed, before_the_last=None):
    async with open_session(setting, seed) as (session, client):
        messages = QUESTION
        for result in "?!":
            reply = (await ask(client, messages, tools=TOOLS)).message
            messages = with_results(messages, reply, result)
        if before_the_last:
            await before_the_last()
        assert (await ask(client, messages, tools=TOOLS)).finish_reason == "stop"
    (row,) = rows_of(session)
    row.reward = seed
    return row


def reference_logprobs(model, row):
    """By plain transformers, of the sampled tokens alone."""
    group = Group(prompt_token_ids=row.prompt_token_ids, samples=[row])
    return naive_terms(model, [group])[0][0].detach()


def behaviour_logprobs(row):
    return torch.tensor(row.logprobs)[torch.tensor(row.loss_mask)]


async def assert_episodes_are_token_exact(rig, tiny, job):
    folder = caller_folder(tiny)
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(folder), Tokenizer(str(folder))
    await rig.load(model, version=1)
    setting = setting_for(rig.engine, tokenizer)
    samples = await asyncio.gather(*(three_turns(setting, seed) for seed in range(6)))
    assert len({tuple(sample.token_ids) for sample in samples}) == 6

    rows = [TrainSequence.of(Group(), sample, replay_mask=True) for sample in samples]
    scored = trainer(folder, job.load())[1].compute_logprobs(rows)
    for sample, row in zip(samples, rows, strict=True):
        assert sample.finish_reason == FinishReason.FINISH_REASON_STOP
        assert len(sample.version_spans) == 3
        assert sum(len(support) > 1 for support in supports_of(sample)) >= 12
        for got in (torch.from_numpy(scored[row]), reference_logprobs(model, sample)):
            torch.testing.assert_close(got, behaviour_logprobs(sample), rtol=0, atol=1e-4)
        # The template would have dropped the reasoning that the model wrote, and then saw.
        assert "<think>" not in tokenizer.render(json.loads(sample.messages_json)[:-1], {})
        assert sampled_text(tokenizer, sample).count("<think>") == 3
