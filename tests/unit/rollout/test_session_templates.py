"""Sessions under real models' chat templates, of which TRL has copies."""

import ast
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from rollmesh.data.tokenizer import Tokenizer
from rollmesh_rollout.openai_api.chat_template import SessionTemplate
from rollmesh_rollout.openai_api.session import Session
from rollmesh_rollout.openai_api.tool_parsers import ToolCall, tool_format
from tests.support.models import make_tokenizer
from tests.support.sessions import QUESTION, ScriptedEngine, episode_context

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
    engine = ScriptedEngine(
        tokenizer, [tokenizer.encode(thought + text + end)[1:] for text in replies]
    )
    session, messages = (
        Session(episode_context(engine, tokenizer, draw={"max_new_tokens": 400}), 0),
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


@pytest.fixture
def with_response_template(tiny, tmp_path):
    """Makes a tokenizer with one of TRL's response templates, read without its slow import."""

    def make(name, end):
        module = ast.parse(TEMPLATES.with_name("chat_template_utils.py").read_text())
        wanted = f"{name}_template", "_XML_INLINE_VALUE_PARSER"
        values = {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
        for node in module.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in wanted:
                exec(ast.unparse(node), values)
        chat_template = {"llama3": "llama3_1", "qwen3_5": "qwen3_6"}.get(name, name)
        return published(tiny, tmp_path, chat_template, end, values[wanted[0]])

    return make


async def reply_to(tokenizer, *texts, max_new_tokens=400, stop=(), **agent):
    """The message that an agent gets if the model writes these texts, and the model's prompts."""
    end = [*tokenizer.end_token_ids]
    engine = ScriptedEngine(tokenizer, [tokenizer.encode(text)[1:] + end for text in texts])
    context = episode_context(engine, tokenizer, draw={"max_new_tokens": max_new_tokens}, **agent)
    body = json.dumps({"messages": QUESTION, "tools": TOOLS, "stop": stop}).encode()
    _, (choice,) = await Session(context, 0).complete(body)
    return choice.message, [tokenizer.decode(prompt) for prompt, _ in engine.requests]


def functions_of(message):
    return [call["function"] for call in message.get("tool_calls", ())]


F_OF_A = {"name": "f", "arguments": {"key": "a"}}
HERMES_CALL = f"<tool_call>\n{json.dumps(F_OF_A)}\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "end", "text"),
    [
        ("qwen3", "<|im_end|>", f"<think>hm</think>Wait.\n{HERMES_CALL}"),
        # This template's pattern needs the end token.
        ("llama3", "<|eot_id|>", 'Wait.{"name": "f", "parameters": {"key": "a"}}'),
        ("gemma4", "<turn|>", 'Wait.<|tool_call>call:f{key:<|"|>a<|"|>}<tool_call|>'),
    ],
)
async def test_a_tokenizers_response_template_reads_the_calls(
    with_response_template, monkeypatch, name, end, text
):
    tokenizer, parsed = with_response_template(name, end), []
    parse = tokenizer.parse_response
    monkeypatch.setattr(tokenizer, "parse_response", lambda *a: parsed.append(a) or parse(*a))
    message, _ = await reply_to(tokenizer, text)
    assert (message["content"], functions_of(message), len(parsed)) == ("Wait.", [F_OF_A], 1)
    assert message.get("reasoning_content") == ("hm" if name == "qwen3" else None)
    # A format that the config names is used alone.
    message, _ = await reply_to(tokenizer, text, tool_parser="mistral")
    assert (functions_of(message), len(parsed)) == ([], 1)


@pytest.mark.parametrize(
    ("written", "told"),
    [
        ('{"name": "f", "arguments": {', "not valid JSON"),
        ('{"name": "f", "arguments": {"key": NaN}}', "not valid JSON"),
        ('{"name": "f", "arguments": [1]}', "must be a JSON object"),
        ('{"name": "g"}', "there is no tool"),
        ("7", 'with a "name"'),
        ("[" * 60 + "]" * 60, "nests"),
    ],
)
async def test_the_model_hears_of_a_broken_call_under_a_response_template_too(
    with_response_template, written, told
):
    tokenizer = with_response_template("qwen3", "<|im_end|>")
    message, prompts = await reply_to(tokenizer, f"<tool_call>{written}</tool_call>", HERMES_CALL)
    assert told in prompts[1].partition("Error: ")[2]
    assert functions_of(message) == [F_OF_A]


async def test_a_response_template_makes_no_call_of_one_that_was_cut_short(with_response_template):
    tokenizer = with_response_template("gemma4", "<turn|>")
    text = '<|tool_call>call:f{key:<|"|>a<|"|>}'
    assert tokenizer.parse_response(text, TOOLS)["tool_calls"]
    message, _ = await reply_to(tokenizer, text, max_new_tokens=len(tokenizer.encode(text)) - 1)
    assert (message["content"], functions_of(message)) == (text, [])
    message, _ = await reply_to(tokenizer, f"{text}<tool_call|>", stop=["<tool_call|>"])
    assert (message["content"], functions_of(message)) == (text, [])


async def test_a_response_template_neither_drops_an_argument_nor_strips_it(with_response_template):
    tokenizer = with_response_template("qwen3_5", "<|im_end|>")
    call = "</think><tool_call>\n<function=f>\n<parameter=key>\n    a\n{}</function>\n</tool_call>"
    message, prompts = await reply_to(tokenizer, call.format(""), call.format("</parameter>\n"))
    assert "lacks </parameter>" in prompts[1].partition("Error: ")[2]
    assert functions_of(message) == [{"name": "f", "arguments": {"key": "    a"}}]
