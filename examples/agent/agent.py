"""An ordinary agent on the `openai` client. It answers a question about a person from a record."""

import json

from openai import AsyncOpenAI

LOOK_UP = {
    "name": "look_up",
    "description": "Find a person's record.",
    "parameters": {
        "type": "object",
        "properties": {"person": {"type": "string"}},
        "required": ["person"],
    },
}


def exchange(question, person, record, answer):
    function = {"name": "look_up", "arguments": json.dumps({"person": person})}
    call = {"id": person, "type": "function", "function": function}
    return [
        {"role": "user", "content": question.format(person)},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": person, "content": json.dumps(record)},
        {"role": "assistant", "content": answer},
    ]


# This small model has never seen a tool. With fewer than two examples it hardly ever calls one.
OPENING = [
    {"role": "system", "content": "Answer only."},
    *exchange(
        "Which pet does {} have?", "Tom", {"city": "Paris", "pet": "fish", "job": "teacher"}, "fish"
    ),
    *exchange(
        "Which job does {} do?", "Ann", {"city": "Rome", "pet": "mouse", "job": "driver"}, "driver"
    ),
]


def look_up(task, arguments):
    if arguments != {"person": task.metadata["person"]}:
        return "There is no such person."
    return json.dumps(task.metadata["record"])


async def run(task):
    messages, tools = [*OPENING, *task.messages], [{"type": "function", "function": LOOK_UP}]
    async with AsyncOpenAI(base_url=task.base_url, api_key=task.api_key) as client:
        while True:
            reply = await client.chat.completions.create(
                model="any", messages=messages, tools=tools
            )
            message = reply.choices[0].message
            if not message.tool_calls:
                # Nothing is returned, so [reward] scores this last reply.
                return
            messages.append(message)
            for call in message.tool_calls:
                result = look_up(task, json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
