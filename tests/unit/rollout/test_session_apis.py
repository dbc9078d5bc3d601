"""The three APIs of a session, through the official clients."""

import asyncio
import json
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import Unavailable
from tests.support.images import picture, vision_folder
from tests.support.sessions import (
    QUESTION,
    TOOLS,
    ScriptedEngine,
    all_ids,
    anthropic_client,
    call_text,
    chat_folder,
    episode_context,
    open_session,
    sampled_text,
    samples_of,
    user,
)

IMAGE = picture(0)


class Chat:
    """An agent's conversation. `step` gives the reasoning, the text and each call's id and key."""

    def __init__(self, client):
        self.client, self.history = client, [{"role": "system", "content": "Help."}, *QUESTION]

    def open_stream(self, **more):
        return self.client.chat.completions.create(
            model="m", messages=self.history, tools=TOOLS, stream=True, **more
        )

    async def step(self, streams=False, **more):
        if streams:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in await self.open_stream(**more):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            create = self.client.chat.completions.create
            reply = await create(model="m", messages=self.history, tools=TOOLS, **more)
        message = reply.choices[0].message.model_dump(exclude_none=True)
        self.history.append(message)
        calls = [(c["id"], c["function"]["arguments"]) for c in message.get("tool_calls", ())]
        keys = [(name, json.loads(arguments)["key"]) for name, arguments in calls]
        return message.get("reasoning_content", ""), message.get("content", ""), keys

    def add_result(self, call_id, text, url=None):
        image = [{"type": "image_url", "image_url": {"url": url}}] if url else []
        content = [{"type": "text", "text": text}, *image]
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": content})

    @staticmethod
    def text_of(event):
        return event.choices[0].delta.content or ""


class Responses:
    def __init__(self, client):
        self.client, self.history = client, list(QUESTION)
        tools = [{"type": "function", "strict": False} | TOOLS[0]["function"]]
        self.given = {"model": "m", "instructions": "Help.", "tools": tools}

    def open_stream(self):
        return self.client.responses.create(input=self.history, **self.given, stream=True)

    async def step(self, streams=False, **more):
        if streams:
            async with self.client.responses.stream(input=self.history, **self.given) as stream:
                events = [event async for event in stream]
                reply = await stream.get_final_response()
            assert "".join(map(self.text_of, events)) == reply.output_text
            assert [event.sequence_number for event in events] == list(range(len(events)))
        else:
            reply = await self.client.responses.create(input=self.history, **self.given, **more)
            # The client itself checks nothing.
            openai.types.responses.Response.model_validate(reply.to_dict())
        self.keep(reply)
        thoughts = [item.content[0].text for item in reply.output if item.type == "reasoning"]
        calls = [item for item in reply.output if item.type == "function_call"]
        keys = [(call.call_id, json.loads(call.arguments)["key"]) for call in calls]
        return "".join(thoughts), reply.output_text, keys

    def keep(self, reply):
        self.history += [
            item.model_dump(exclude_none=True, warnings=False) for item in reply.output
        ]

    def add_result(self, call_id, text, url=None):
        image = [{"type": "input_image", "image_url": url}] if url else []
        output = [{"type": "input_text", "text": text}, *image]
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": output})

    @staticmethod
    def text_of(event):
        return event.delta if event.type == "response.output_text.delta" else ""


class Chained(Responses):
    def keep(self, reply):
        self.given["previous_response_id"], self.history = reply.id, []


class Messages:
    def __init__(self, client):
        self.client = anthropic_client(client)
        tools = [{"name": "look_up", "input_schema": {"type": "object"}}]
        self.history = list(QUESTION)
        self.given = {"model": "m", "system": "Help.", "tools": tools, "messages": self.history}

    def open_stream(self):
        return self.client.messages.create(**self.given, max_tokens=999, stream=True)

    async def step(self, streams=False, **more):
        if streams:
            async with self.client.messages.stream(**self.given, max_tokens=999) as stream:
                self.last = await stream.get_final_message()
        else:
            self.last = await self.client.messages.create(**self.given, max_tokens=999, **more)
            anthropic.types.Message.model_validate(self.last.to_dict())
        blocks = self.last.content
        self.history.append({"role": "assistant", "content": blocks})
        return (
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.id, block.input["key"]) for block in blocks if block.type == "tool_use"],
        )

    def add_result(self, call_id, text, url=None):
        source = {"type": "url", "url": url}
        if url and url.startswith("data:"):
            source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        image = [{"type": "image", "source": source}] if url else []
        result = {"type": "tool_result", "tool_use_id": call_id, "is_error": text == "B"}
        if self.history[-1]["role"] != "user":
            self.history.append(user([]))
        content = [{"type": "text", "text": text}, *image]
        self.history[-1]["content"].append(result | {"content": content})

    @staticmethod
    def text_of(event):
        is_text = event.type == "content_block_delta" and event.delta.type == "text_delta"
        return event.delta.text if is_text else ""


APIS = [Chat, Responses, Chained, Messages]
REFUSALS = openai.BadRequestError, anthropic.BadRequestError


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(str(chat_folder(tiny)))


@pytest.fixture
def scripted(tokenizer):
    @asynccontextmanager
    async def scripted(api, *replies, tokenizer=tokenizer, **options):
        engine = ScriptedEngine(tokenizer, replies)
        async with open_session(episode_context(engine, tokenizer, **options)) as (session, client):
            agent = api(client)
            async with agent.client:
                yield session, agent, engine

    return scripted


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_every_api_gives_one_sample_with_the_same_ids(scripted, tokenizer, api, streams):
    # A word that is one token is written letter by letter, so that text would tokenize otherwise.
    first = tokenizer.encode(f"<think>hm</think>Wait é.{call_text('a')}{call_text('b')}<end>")[1:]
    first[1:1] = [tokenizer.encode(letter)[1] for letter in "user"]
    broken = "Oh.<tool_call>{</tool_call>"
    async with scripted(api, first, broken, call_text("c"), "done") as (session, agent, _):
        thought, text, calls = await agent.step(streams)
        assert (thought, text, [key for _, key in calls]) == ("userhm", "Wait é.", ["a", "b"])
        for call_id, key in calls:
            agent.add_result(call_id, key.upper())
        # What was streamed of the broken turn cannot be taken back.
        _, text, ((call_id, key),) = await agent.step(streams)
        assert (text, key) == ("Oh." * streams, "c")
        agent.add_result(call_id, "C")
        assert await agent.step(streams) == ("", "done", [])

    (sample,) = samples_of(session)
    messages = json.loads(sample.messages_json)
    results = "<tag>user\n<tool_response>{}</tool_response><end>\n<tag>assistant\n".format
    rest = "\n" + results("A</tool_response>\n<tool_response>B") + f"{broken}<end>\n"
    rest += results(messages[6]["content"]) + f"{call_text('c')}<end>\n{results('C')}done<end>"
    prompt = tokenizer.render([{"role": "system", "content": "Help."}, *QUESTION], {"tools": TOOLS})
    assert all_ids(sample) == tokenizer.encode(prompt) + first + tokenizer.encode(rest)[1:]
    assert session.trajectory.reply_count == 3
    assert [m["content"] for m in messages if m.get("is_error")] == ["B"] * (api is Messages)


@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize("api", [Chat, Responses, Messages])
async def test_text_arrives_as_it_is_sampled_and_is_not_trained_if_the_client_leaves(
    scripted, tokenizer, api, leaves
):
    gate, ids = asyncio.Event(), lambda text: tokenizer.encode(text)[1:]
    replies = call_text("a"), "<tool_call>{</tool_call>", [*ids("So"), gate, *ids(" on<end>")], "Ok"
    async with scripted(api, *replies) as (session, agent, _):
        agent.add_result((await agent.step())[2][0][0], "A")
        text = ""
        async with await agent.open_stream() as stream:
            async for event in stream:
                text += agent.text_of(event)
                if text == "So" and leaves:
                    break
                if text == "So":
                    gate.set()
        if leaves:
            async with asyncio.timeout(10):
                await session._calls.until(lambda count: not count)
            assert (await agent.step())[1] == "Ok"
    (sample,) = samples_of(session)
    ending = "Ok" if leaves else f"{replies[1]}<end>So on"
    assert sampled_text(tokenizer, sample) == f"{replies[0]}<end>{ending}<end>"
    assert (text, session.trajectory.reply_count) == ("So" if leaves else "So on", 2)


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
async def test_a_retry_trains_nothing_twice(scripted, tokenizer, api):
    stuck = [*tokenizer.encode("lost")[1:], asyncio.Event()]
    async with scripted(api, stuck, "a", "b") as (session, agent, _):
        # The client gives up on the first try, and makes the second itself.
        assert (await agent.step(timeout=0.3))[1] == "a"
        # As if that reply had been lost on its way.
        agent.history.pop()
        assert (await agent.step(extra_headers={"x-stainless-retry-count": "2"}))[1] == "a"
        agent.history.pop()
        assert (await agent.step())[1] == "b"
    assert [sampled_text(tokenizer, s) for s in samples_of(session)] == ["a<end>", "b<end>"]


async def test_a_stream_holds_a_stop_string_back_and_reports_a_fault(scripted, tokenizer):
    async with scripted(Chat, "a Se b Seen: 42") as (_, agent, _):
        assert (await agent.step(True, stop="Seen:"))[1] == "a Se b "
    async with scripted(Messages, "a Seen: 42") as (_, agent, _):
        assert (await agent.step(stop_sequences=["Seen:"]))[1] == "a "
        assert (agent.last.stop_reason, agent.last.stop_sequence) == ("stop_sequence", "Seen:")

    def failing():
        yield from tokenizer.encode("So")[1:]
        raise Unavailable("gone")

    class Slow(ScriptedEngine):
        async def generate(self, *args, **options):
            async for chunks in super().generate(*args, **options):
                yield chunks
                await asyncio.sleep(0.01)

    for api in (Chat, Responses, Messages):
        context = episode_context(Slow(tokenizer, [failing()]), tokenizer)
        async with open_session(context) as (session, client):
            with pytest.raises((openai.APIError, anthropic.APIError), match="gone"):
                await api(client).step(True)
        assert not session.trajectory.to_samples(1)


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        (Responses, {"type": "function", "name": "look_up"}),
        (Messages, {"type": "tool", "name": "look_up"}),
        (Chat, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}}),
    ],
)
async def test_the_forced_start_of_a_call_is_not_trained(scripted, tokenizer, api, choice):
    rest = ' {"key": "a"}}</tool_call>'
    async with scripted(api, "broken", rest) as (session, agent, _):
        assert (await agent.step(tool_choice=choice))[2][0][1] == "a"
    (sample,) = samples_of(session)
    assert sampled_text(tokenizer, sample).removesuffix("<end>") == f"broken<end>{rest}"
    assert tokenizer.decode(all_ids(sample)).count('"look_up", "arguments":') == 2


async def test_every_api_takes_an_image_as_data_and_fetches_none(scripted, tiny):
    tokenizer, prompts = Tokenizer(str(vision_folder(tiny, "qwen3_vl"))), []
    tokenizer.context_length, draw = None, {"max_new_tokens": 200, "temperature": 1}
    for api in APIS:
        async with scripted(api, call_text("a"), "ok", tokenizer=tokenizer, draw=draw) as run:
            session, agent, engine = run
            call_id = (await agent.step())[2][0][0]
            agent.add_result(call_id, "A", "https://images.invalid/a.png")
            with pytest.raises(REFUSALS, match="no URL is fetched"):
                await agent.step()
            agent.history.pop()
            agent.add_result(call_id, "A", IMAGE.data_url)
            await agent.step()
        (sample,) = session.trajectory.to_samples(1)
        assert [span.name for span in sample.image_spans] == [IMAGE.name]
        prompts.append(engine.requests[1][0])
    assert prompts == prompts[:1] * len(APIS)


async def test_responses_are_stored_as_openais_are(scripted, tokenizer):
    async with scripted(Responses, "a", "b", "c", "d", "long" * 9) as (session, agent, engine):
        create = agent.client.responses.create
        first = await create(model="m", input="go", instructions="Help.")
        await create(model="m", input="on", previous_response_id=first.id)
        assert "Help." not in tokenizer.decode(engine.requests[1][0])
        reference = {"type": "item_reference", "id": first.output[0].id}
        await create(model="m", input=[user("go"), reference, user("on")], instructions="Help.")
        unstored = await create(model="m", input="go", store=False)
        with pytest.raises(openai.BadRequestError) as refusal:
            await create(model="m", input="on", previous_response_id=unstored.id)
        assert refusal.value.code == "previous_response_not_found"
        cut = await create(model="m", input="go", max_output_tokens=4)
        assert (cut.status, cut.output_text, cut.usage.output_tokens) == ("incomplete", "long", 4)
    texts = [sampled_text(tokenizer, s).replace("<end>", "") for s in samples_of(session)]
    assert texts == ["b", "ac", "d", "long"]


async def test_a_refusal_has_the_apis_own_shape_and_names(scripted):
    async with scripted(Responses) as (_, agent, _):
        for name, value in {
            "input": [{"role": "king", "content": "x"}],
            "tools": [{"type": "web_search"}],
            "max_output_tokens": 0,
            "conversation": "c1",
            "background": True,
            "temperature": 0.1,
        }.items():
            with pytest.raises(openai.BadRequestError, match=name) as refusal:
                await agent.step(extra_body={name: value})
            assert refusal.value.param == name

    async with scripted(Messages, "a") as (_, agent, engine):
        for name, value in {
            "messages": [user([{"type": "document", "source": {}}])],
            "tools": [{"type": "bash_20250124", "name": "bash"}],
            "tool_choice": {"type": "tool", "name": "other"},
            "stop_sequences": [""],
            "mcp_servers": [{"name": "a"}],
        }.items():
            with pytest.raises(anthropic.BadRequestError, match=name) as refusal:
                await agent.step(extra_body={name: value})
            assert refusal.value.body["error"]["type"] == "invalid_request_error"
        count = agent.client.with_options(api_key="other").messages.count_tokens
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await count(**agent.given)
        # Other clients send the key in this header.
        counted = await count(**agent.given, extra_headers={"X-Api-Key": agent.client.api_key})
        await agent.step()
    assert counted.input_tokens == agent.last.usage.input_tokens == len(engine.requests[0][0])
