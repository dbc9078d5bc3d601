"""An ordinary agent on the `openai` client. It looks up where a person lives."""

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
# This small model has never seen a tool, so it gets one example. Even then it nearly always makes
# the result up, and that is what training changes.
CALL = {"name": "look_up", "arguments": json.dumps({"person": "Tom"})}
OPENING = [
    {"role": "system", "content": "Answer only."},
    {"role": "user", "content": "Which city does Tom live in?"},
    {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "a", "content": "Tom is a teacher in Paris."},
    {"role": "assistant", "content": "Paris"},
]


def look_up(task, arguments):
    if arguments != {"person": task.metadata["person"]}:
        return "There is no such person."
    return task.metadata["record"]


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
