"""Files in each system's convention, run as they are by a worker's scorer."""

import json
from types import SimpleNamespace

import pytest
import pytest_asyncio

from rollmesh.config.sections.reward import RewardSection
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, Internal
from rollmesh.generation.proto_convert import reward_to_proto
from rollmesh.rewards.allowlist import RewardAllowlist
from rollmesh.rewards.pool import RewardPool
from rollmesh.v1 import Group, Sample
from rollmesh_rollout.request import parse_request
from rollmesh_rollout.scoring import GroupScorer
from tests.support.models import BOS, END, TAG, make_tokenizer
from tests.support.requests import request

pytestmark = pytest.mark.asyncio(loop_scope="module")

FILES = {
    "native.py": """
def score(sample, broken_on=None):
    if sample.response == broken_on:
        raise ValueError("cannot")
    return {"score": 1, "size": len(sample.response), "seen": sample.response}

def only_first(samples):
    return [4, None]

def nothing(sample):
    pass
""",
    "for_trl.py": """
import json

def accuracy_reward(completions, solution, **kwargs):
    contents = [completion[0]["content"] for completion in completions]
    return [1.0 if content == truth else None for content, truth in zip(contents, solution)]

async def spy(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("seen", [json.dumps([prompts, completions, completion_ids, kwargs])] * len(prompts))
    log_extra("place", range(len(prompts)))
    return [len(prompts)] * len(prompts)
""",
    "for_verl.py": """
import json

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    seen = json.dumps([data_source, solution_str, ground_truth, extra_info])
    return {"score": (solution_str == ground_truth) + bonus, "acc": True, "seen": seen}

async def batched(data_sources, solution_strs, ground_truths, extra_infos, **reward_kwargs):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos)
    return [compute_score(*row, **reward_kwargs) for row in rows]
""",
    "for_slime/rm.py": """
import json
from slime.utils.types import Sample

async def reward_func(args, sample, **kwargs):
    if not isinstance(sample, Sample):
        raise TypeError("not a Sample")
    seen = json.dumps([vars(sample) | {"status": sample.status.name}, vars(args)])
    return {"value": float(sample.status == Sample.Status.COMPLETED), "seen": seen}

async def group_rm(args, samples):
    return [sample.index * args.scale for sample in samples]
""",
    "for_areal.py": """
import json

def reward_fn(prompt, completions, prompt_ids, completion_ids, answer, **kwargs):
    return float(completions.startswith(answer))

def spy(prompt, text, ids, more_ids, **row):
    return {"score": 0, "seen": json.dumps([prompt, text, ids, more_ids, row])}
""",
}
MESSAGES = [{"role": "user", "content": "2+2?"}]
RENDERED = "<bos>user: 2+2?<end>assistant:"


def encode(text):
    return make_tokenizer().encode(text, add_special_tokens=False)


PROMPT_IDS = [BOS, *encode("user: 2+2?"), END, *encode("assistant:")]
# The first response has a tag that is a special token, and ends. The second is cut off.
IDS = [[TAG, *encode("4"), END], encode("55555")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("styles")
    (folder / "for_slime").mkdir()
    for name, source in FILES.items():
        (folder / name).write_text(source)
    return folder


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pool(folder):
    async with RewardPool(folder, max_concurrent=1) as pool:
        yield pool


@pytest.fixture(scope="module")
def score_group(pool, tiny):
    tokenizer = Tokenizer(str(tiny.folder("llama")))

    async def score_group(table, metadata=None, **changes):
        reward = RewardSection(retries=0, **table)
        await pool.check({"reward": reward})
        row = {"prompt": {"messages": MESSAGES}, "label_json": '"4"', "sampling__max_new_tokens": 5}
        asked = request(metadata_json=json.dumps(metadata or {}), **row | changes)
        asked.reward.CopyFrom(reward_to_proto(reward))
        run = SimpleNamespace(value=SimpleNamespace(steps=12))
        scorer = GroupScorer(pool, RewardAllowlist([reward]), tokenizer, run)
        samples = [
            Sample(
                token_ids=ids,
                text=tokenizer.decode_response(ids),
                finish_reason="FINISH_REASON_STOP" if END in ids else "FINISH_REASON_LENGTH",
                version_spans=[{"version": 3, "end": len(ids)}],
            )
            for ids in IDS
        ]
        group = Group(samples=samples, slot=10)
        await scorer.score(asked, parse_request(asked, tokenizer, scorer.allowlist), group)
        return group.samples

    return score_group


def rewards(samples):
    return [sample.reward if sample.HasField("reward") else None for sample in samples]


def seen(sample):
    return json.loads(sample.reward_notes["seen"])


async def test_a_native_response_keeps_a_tag_and_loses_the_end_token(score_group):
    first, _ = await score_group({"function": "native.py:score"})
    assert first.reward_notes["seen"] == "<tag>4"
    assert rewards(await score_group({"function": "regex", "kwargs": {"pattern": "^<tag>4$"}})) == [
        1,
        0,
    ]


async def test_trl(score_group):
    accuracy = {"function": "for_trl.py:accuracy_reward", "style": "trl"}
    assert rewards(await score_group(accuracy, label_column="solution")) == [1, None]

    spy = accuracy | {"function": "for_trl.py:spy", "kwargs": {"k": 1}}
    samples = await score_group(spy, {"level": 2, "completion": "unused"}, label_column="solution")
    completions = [[{"role": "assistant", "content": text}] for text in ("4", "55555")]
    columns = {"solution": ["4", "4"], "level": [2, 2], "k": 1}
    assert seen(samples[0]) == [[MESSAGES] * 2, completions, IDS, columns]
    assert [dict(s.components) for s in samples] == [{"progress": 0.25, "place": n} for n in (0, 1)]

    alone = spy | {"mode": "per_sample"}
    first, _ = await score_group(alone, prompt={"text": "2+2?"}, prompt_column="question")
    assert seen(first) == [["2+2?"], ["4"], IDS[:1], {"question": ["2+2?"], "label": ["4"], "k": 1}]


@pytest.mark.parametrize(
    "table", [{"function": "for_verl.py"}, {"function": "for_verl.py:batched", "mode": "group"}]
)
async def test_verl(score_group, table):
    table = table | {"style": "verl", "kwargs": {"bonus": 0.5}}
    added = {"num_turns": 2, "rollout_reward_scores": {}}
    for extra_info in ({"index": 7}, None):
        row = {
            "data_source": "sums",
            "reward_model": {"ground_truth": "4"},
            "extra_info": extra_info,
        }
        samples = await score_group(table, row, label_column="reward_model.ground_truth")
        assert rewards(samples) == [1.5, 0.5] and samples[0].components == {"acc": 1}
        assert seen(samples[0]) == ["sums", "4", "4", (extra_info or {}) | added]


async def test_slime(score_group):
    table = {"function": "for_slime.rm.reward_func", "style": "slime", "key": "value"}
    samples = await score_group(
        table, {"metadata": {"rm_type": "math"}, "tools": '[{"name": "add"}]'}
    )
    sample, args = seen(samples[0])
    assert rewards(samples) == [1, 0] and seen(samples[1])[0]["status"] == "TRUNCATED"
    assert sample == {
        "prompt": RENDERED,
        "response": "<tag>4<end>",
        "label": "4",
        "metadata": {"rm_type": "math", "tools": [{"name": "add"}]},
        "tokens": PROMPT_IDS + IDS[0],
        "response_length": 3,
        "loss_mask": [1, 1, 1],
        "index": 20,
        "group_index": 10,
        "reward": None,
        "status": "COMPLETED",
    }
    assert (args["rollout_max_response_len"], args["n_samples_per_prompt"]) == (5, 2)

    group = {"function": "for_slime.rm.group_rm", "mode": "group", "kwargs": {"scale": 2}}
    assert rewards(await score_group(table | group)) == [40, 42]


async def test_areal(score_group):
    table = {"function": "for_areal.py:reward_fn", "style": "areal"}
    assert rewards(await score_group(table, label_json='"5"', label_column="answer")) == [0, 1]

    spy = table | {"function": "for_areal.py:spy"}
    first, _ = await score_group(spy, {"id": 1}, prompt_column="messages", label_column="answer")
    row = {"messages": MESSAGES, "answer": "4", "id": 1}
    assert seen(first) == [RENDERED, "<tag>4<end>", PROMPT_IDS, IDS[0], row]
    # A column called `prompt` gives way to the argument of that name.
    assert seen((await score_group(spy))[0])[-1] == {"label": "4"}


async def test_parts_are_weighted_and_take_from_their_table_what_applies(score_group):
    parts = [
        {"name": "right", "function": "for_trl.py:accuracy_reward", "weight": 2.0},
        {"name": "own", "function": "native.py:score", "style": "native", "weight": -0.25},
        {"name": "long", "function": "overlong", "kwargs": {"buffer": 4}},
    ]
    samples = await score_group({"style": "trl", "parts": parts}, label_column="solution")
    assert rewards(samples) == [2 - 0.25 - 0.5, -0.25 - 1]
    assert samples[0].components == {"right": 1, "own": 1, "own/size": 6, "long": -0.5}
    assert "right" not in samples[1].components and samples[1].reward_notes["own/seen"] == "55555"


async def test_parts_that_return_none_or_fail(score_group):
    first = {"name": "first", "function": "native.py:only_first", "mode": "group"}
    nothing = {"name": "nothing", "function": "native.py:nothing"}
    assert rewards(await score_group({"parts": [first, nothing]})) == [4, None]

    parts = [first, {"name": "b", "function": "native.py:score", "kwargs": {"broken_on": "<tag>4"}}]
    assert rewards(await score_group({"parts": parts})) == [None, 1]
    zeroed = await score_group({"parts": parts, "on_error": "zero"})
    assert rewards(zeroed) == [4, 1] and "native.py, line 4" in zeroed[0].reward_error
    with pytest.raises(Internal, match="cannot"):
        await score_group({"parts": parts, "on_error": "fail"})


PART = {"name": "a", "function": "math"}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"function": "for_trl.py:accuracy_reward"}, 'written for style = "trl"'),
        ({"function": "for_verl.py:compute_score"}, 'written for style = "verl"'),
        ({"function": "for_verl.py:batched", "style": "verl"}, 'with mode = "group"'),
        ({"function": "for_areal.py:reward_fn"}, 'written for style = "areal"'),
        ({"function": "native.py:nothing", "style": "trl"}, "does not fit"),
        ({"function": "for_verl.py", "style": "verl", "kwargs": {"bonnus": 1}}, "'bonnus'"),
        ({"function": "for_areal.py:spy", "style": "areal", "mode": "group"}, "one sample at a"),
        ({"function": "regex"}, "its kwargs are pattern, extract"),
        ({"function": "regex", "kwargs": {"pattern": "("}}, "not a regular expression"),
        ({"function": "format", "kwargs": {"tags": "think"}}, "kwargs.tags is a list"),
        ({"function": "judge", "kwargs": {"model": "m"}}, "kwargs.url: field required"),
        ({"function": "http://me:word@host.invalid"}, "may hold no password"),
        ({"function": "http://host.invalid", "headers_env": {"Key": "sk-1"}}, "the name of an"),
        ({"function": "math", "headers_env": {"Key": "KEY"}}, "for a URL or the judge"),
        ({"function": "math", "parts": [PART]}, "both a function and parts"),
        ({"parts": [PART, PART]}, "two parts with the name 'a'"),
        ({"parts": [PART], "kwargs": {"k": 1}}, "would reach no part"),
        ({"parts": [PART | {"function": "maths"}]}, "parts.a.function = .*did you mean 'math'"),
    ],
)
async def test_settings_that_cannot_work_are_refused_with_their_cause(pool, table, words):
    with pytest.raises(InputError, match=words):
        await pool.check({"reward": RewardSection(**table)})
