"""Reads and writes the tool calls of each model family."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollmesh.data.chat.repairs import PlainTools
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.generation.agent import ToolParser
from rollmesh.utils.json import parse_json, to_json

# Each tool's name, and the JSON schema of its parameters.
Schemas = Mapping[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote."""

    name: str
    arguments: dict[str, Any]
    # What the model is told when the call cannot be made.
    problem: str = ""


class ToolFormat(PlainTools):
    """A format of tool calls. The base is Hermes', which Qwen2.5 and Qwen3 use too."""

    # Empty in a format that has no such tag.
    call_end = "</tool_call>"

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """The text before the first call, and the calls."""
        content, *blocks = text.split("<tool_call>")
        return content, [self._read(block, schemas) for block in blocks]

    def write(self, calls: list[ToolCall]) -> str:
        """The calls as the model would write them."""
        return super().write_functions([{"name": c.name, "arguments": c.arguments} for c in calls])

    def write_functions(self, functions: list[dict[str, Any]]) -> str:
        return self.write([ToolCall(**function) for function in functions])

    def opening(self, name: str | None) -> str:
        """How a call begins, of this tool or of any."""
        return "<tool_call>\n" + _json_opening(name, "arguments")

    def _read(self, block: str, schemas: Schemas) -> ToolCall:
        try:
            # The closing tag may also stand inside a string, so the JSON decides where it ends.
            value, rest = _leading_json(block)
            if rest.partition(self.call_end)[0].strip():
                raise ValueError("there is more text behind it")
        except ValueError as error:
            return _not_json(error)
        return _call_of(value)


class Llama3Json(ToolFormat):
    """Llama 3's format: bare JSON objects, perhaps behind `<|python_tag|>`."""

    call_end = result_start = result_end = ""

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        content, tag, rest = text.partition("<|python_tag|>")
        if not tag:
            # Without the tag, only its keys tell a call from a response in JSON.
            if not re.match(r'\s*\{\s*"(name"|type"\s*:\s*"function")', text):
                return text, []
            content, rest = "", text
        calls: list[ToolCall] = []
        while (rest := rest.lstrip("; \n")).startswith("{") or not calls:
            try:
                value, rest = _leading_json(rest)
            except ValueError as error:
                return content, [*calls, _not_json(error)]
            if not tag and value.keys().isdisjoint({"parameters", "arguments"}):
                is_plain_json = not calls and _call_of(value).name not in schemas
                if is_plain_json:
                    return text, []
            calls.append(_call_of(value))
        return content, calls

    def write(self, calls: list[ToolCall]) -> str:
        return "; ".join(_as_json(call, "parameters") for call in calls)

    def opening(self, name: str | None) -> str:
        return _json_opening(name, "parameters")


class Mistral(ToolFormat):
    """Mistral's format: a JSON list of calls, or in later models `name[ARGS]{...}` for each."""

    call_end = ""
    result_start, result_end = "[TOOL_RESULTS]", "[/TOOL_RESULTS]"

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        content, *blocks = text.split("[TOOL_CALLS]")
        return content, [call for block in blocks for call in self._calls(block)]

    def write(self, calls: list[ToolCall]) -> str:
        return f"[TOOL_CALLS] [{', '.join(map(_as_json, calls))}]"

    def opening(self, name: str | None) -> str:
        return "[TOOL_CALLS]" + (f" [{_json_opening(name, 'arguments')}" if name else "")

    def _calls(self, block: str) -> Iterator[ToolCall]:
        named = re.match(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?", block)
        try:
            value, _ = _leading_json(block[named.end() :] if named else block)
        except ValueError as error:
            yield _not_json(error)
            return
        if named:
            value = {"name": named[1], "arguments": value}
        yield from map(_call_of, value if isinstance(value, list) and value else [value])


class Qwen3Coder(ToolFormat):
    """Qwen3-Coder's format: `<function=...>` with a `<parameter=...>` for each argument."""

    def write(self, calls: list[ToolCall]) -> str:
        def block(call: ToolCall) -> str:
            parameters = "".join(
                f"<parameter={key}>\n{_as_text(value)}\n</parameter>\n"
                for key, value in call.arguments.items()
            )
            return f"{self.opening(call.name)}{parameters}</function>\n</tool_call>"

        return "\n".join(map(block, calls))

    def opening(self, name: str | None) -> str:
        return "<tool_call>\n" + (f"<function={name}>\n" if name else "")

    def _read(self, block: str, schemas: Schemas) -> ToolCall:
        function = re.match(r"\s*<function=([^>\n]+)>(.*)</function>", block, re.DOTALL)
        if not function:
            return ToolCall("", {}, "the tool call is not <function=NAME>...</function>")
        name, arguments = function[1], {}
        for part in function[2].split("<parameter=")[1:]:
            key, _, rest = part.partition(">")
            value, end, _ = rest.rpartition("</parameter>")
            if not end:
                return ToolCall(name, {}, "a parameter of the tool call lacks </parameter>")
            value = value.removeprefix("\n").removesuffix("\n")
            arguments[key] = _typed(value, _get(schemas, name, "properties", key))
        return ToolCall(name, arguments)


class Glm(ToolFormat):
    """GLM's format: the name, then an `<arg_key>` and an `<arg_value>` for each argument."""

    def write(self, calls: list[ToolCall]) -> str:
        def block(call: ToolCall) -> str:
            pairs = "".join(
                f"\n<arg_key>{key}</arg_key>\n<arg_value>{_as_text(value)}</arg_value>"
                for key, value in call.arguments.items()
            )
            return f"{self.opening(call.name)}{pairs}\n</tool_call>"

        return "\n".join(map(block, calls))

    def opening(self, name: str | None) -> str:
        return f"<tool_call>{name or ''}"

    def _read(self, block: str, schemas: Schemas) -> ToolCall:
        inside, end, _ = block.rpartition(self.call_end)
        head, *pairs = inside.split("<arg_key>")
        if not end:
            return ToolCall("", {}, "the tool call lacks </tool_call>")
        name, arguments = head.strip(), {}
        for pair in pairs:
            key, _, rest = pair.partition("</arg_key>")
            value, end, _ = rest.partition("<arg_value>")[2].rpartition("</arg_value>")
            if not end:
                return ToolCall(name, {}, "an <arg_key> of the tool call lacks its <arg_value>")
            arguments[key] = _typed(value, _get(schemas, name, "properties", key))
        return ToolCall(name, arguments)


_FORMATS = {
    "glm": Glm(),
    "hermes": ToolFormat(),
    "llama3_json": Llama3Json(),
    "mistral": Mistral(),
    "qwen3_coder": Qwen3Coder(),
}
# The first of these markers that a chat template has tells its format.
_MARKERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "ipython": "llama3_json",
}


def tool_format(parser: ToolParser, template: str) -> ToolFormat:
    """The format that `parser` names or, for `auto`, that the chat template's source shows."""
    detected = next((name for marker, name in _MARKERS.items() if marker in template), "hermes")
    return _FORMATS[detected if parser == "auto" else parser]


def parse_by_response_template(
    tokenizer: Tokenizer, text: str, end: str, tools: list[dict[str, Any]]
) -> tuple[str, list[ToolCall]] | None:
    """The content and the calls as transformers reads them. `end` is the end token, if sampled.

    None unless there are calls and all are sound. A `ToolFormat` then reads the text, since it can
    tell the model what is wrong with a call.
    """
    try:
        message = tokenizer.parse_response(text + end, tools)
        functions = [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
        # The library allows NaN and any depth, which a stored conversation cannot hold.
        calls = [_call_of(_leading_json(function)[0]) for function in functions]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    if not calls or any(call.problem for call in calls):
        return None
    return (message.get("content") or "").removesuffix(end), calls


def _leading_json(text: str) -> tuple[Any, str]:
    """The JSON value that the text begins with, and the rest. Raises ValueError."""
    text = text.lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(error.msg.removesuffix(" at")) from None
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    # Less deep than a stored conversation may be, which holds it.
    return parse_json(text[:end], max_depth=48), text[end:]


def _not_json(error: ValueError) -> ToolCall:
    return ToolCall("", {}, f"the tool call is not valid JSON: {error}")


def _call_of(value: Any) -> ToolCall:
    if not isinstance(name := _get(value, "name"), str):
        return ToolCall("", {}, 'a tool call is a JSON object with a "name"')
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        # Some models write them as a string, as OpenAI's API does.
        arguments = _typed(arguments, {"type": "object"})
    if not isinstance(arguments, dict):
        return ToolCall(name, {}, "the arguments of a tool call must be a JSON object")
    return ToolCall(name, arguments)


def _typed(text: str, schema: Any) -> Any:
    """XML has only text, so the parameter's schema says whether to read it as JSON."""
    options = _get(schema, "anyOf")
    kinds = [_get(each, "type") for each in (options if isinstance(options, list) else [schema])]
    if schema is None or "string" in str(kinds):
        return text
    try:
        spelt = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
        value, rest = _leading_json(spelt)
    except ValueError:
        return text
    return text if rest.strip() else value


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _as_json(call: ToolCall, key: str = "arguments") -> str:
    return to_json({"name": call.name, key: call.arguments})


def _json_opening(name: str | None, key: str) -> str:
    return '{"name":' + (f' {to_json(name)}, "{key}":' if name else "")
