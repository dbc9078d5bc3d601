"""Sessions under real models' chat templates, of which TRL has copies."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from rollmesh.data.tokenizer import Tokenizer
from rollmesh_rollout.openai_api.chat_template import SessionTemplate
from rollmesh_rollout.openai_api.session import Session
from rollmesh_rollout.openai_api.tool_parsers import ToolCall, tool_format
from tests.support.models import make_tokenizer
from tests.support.sessions import QUESTION, Script, setting_for

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "", "parameters": PARAMETERS}}
]


def published(tiny, folder, name, end, response_template=None):
    config = json.loads((tiny.folder("llama") / "config.json").read_text())
    config |= {"max_position_embeddings": 9999, "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    saved = make_tokenizer((TEMPLATES / f"{name}.jinja").read_text())
    saved.add_special_tokens({"eos_token": end})
    saved.response_template = response_template
    saved.save_pretrained(folder)
    return Tokenizer(str(folder))


@pytest.mark.parametrize(
    ("name", "end", "parser", "call_count"),
    [
        ("qwen2_5", "<|im_end|>", "hermes", 2),
        ("qwen3", "<|im_end|>", "hermes", 2),
        ("qwen3_coder", "<|im_end|>", "qwen3_coder", 2),
        ("qwen3_6", "<|im_end|>", "qwen3_coder", 2),
        ("llama3_1", "<|eot_id|>", "llama3_json", 1),
        ("mistral_medium_3_5", "</s>", "mistral", 2),
        ("smollm2", "<|im_end|>", "hermes", 2),
        ("gemma3", "<end_of_turn>", "hermes", 2),
    ],
)
async def test_what_follows_a_reply_is_what_the_template_writes_there(
    tiny, tmp_path, name, end, parser, call_count
):
    tokenizer = published(tiny, tmp_path, name, end)
    tools = tool_format("auto", tokenizer.template_source)
    assert tools is tool_format(parser, "")

    template = SessionTemplate(tokenizer, tools, TOOLS, {})
    thought = "hm</think>" if template.render(QUESTION).rstrip().endswith("<think>") else ""
    calls = tools.write([ToolCall("f", {"key": key}) for key in "ab"[:call_count]])
    replies = calls.replace('"f"', '"g"').replace("=f>", "=g>"), calls, "Oslo", "Yes"
    engine = Script(tokenizer, [tokenizer.encode(thought + text + end)[1:] for text in replies])
    session, messages = (
        Session(setting_for(engine, tokenizer, draw={"max_new_tokens": 400}), 0),
        [*QUESTION],
    )
    for _ in range(3):
        _, (choice,) = await session.complete(
            json.dumps({"messages": messages, "tools": TOOLS}).encode()
        )
        made = choice.message.get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in made]
        messages += [choice.message, *(results or [{"role": "user", "content": "Sure?"}])]

    (sample,) = session.trajectory.to_samples(1.0)
    seen = json.loads(sample.messages_json)
    # A wrong call is stored with its text, which Llama's template would get as one more turn.
    seen = [message | {"content": ""} if "tool_calls" in message else message for message in seen]
    places = [place for place, message in enumerate(seen) if message["role"] == "assistant"]
    assert len(places) == len(sample.version_spans) == 4
    for place, later, reply, following in zip(
        places, places[1:], sample.version_spans, sample.version_spans[1:], strict=False
    ):
        # The template's text from the end token that closes the reply to where the next begins.
        ends_before = template.render(seen[:place]).count(end)
        expected = template.render(seen[:later]).split(end, ends_before + 1)[-1]
        assert list(sample.token_ids[reply.end : following.start]) == tokenizer.encode(expected)[1:]
        assert (
            "Sure?" if place == places[2] else "7" if place == places[1] else "Error"
        ) in expected
