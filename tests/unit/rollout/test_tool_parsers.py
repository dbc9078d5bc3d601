"""The formats in which models write tool calls."""

import pytest

from rollmesh_rollout.openai_api.tool_parsers import ToolCall, tool_format


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        (
            "<tool_call>",
            '<tool_call>\n{"name": "f", "arguments": {"n": 1, "s": "2"}}\n</tool_call>',
        ),
        ("<tool_call>", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1, \\"s\\": \\"2\\"}"}'),
        ("ipython", '{"name": "f", "parameters": {"n": 1, "s": "2"}}'),
        ("ipython", '<|python_tag|>{"name": "f", "parameters": {"n": 1, "s": "2"}}'),
        ("[TOOL_CALLS]", '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1, "s": "2"}}]'),
        ("[TOOL_CALLS]", '[TOOL_CALLS]f[ARGS]{"n": 1, "s": "2"}'),
        (
            "<tool_call><arg_key>",
            "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>"
            "<arg_key>s</arg_key><arg_value>2</arg_value></tool_call>",
        ),
        (
            "<tool_call><function=",
            "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n"
            "<parameter=s>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_each_format_is_told_by_the_template_and_never_raises(sign, text):
    tools, call = tool_format("auto", sign), ToolCall("f", {"n": 1, "s": "2"})
    schemas = {"f": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}}
    assert tools.parse(text, schemas) == ("", [call])
    assert tools.parse(tools.write([call, call]), schemas)[1] == [call, call]
    assert tools.parse('{"name": "Ada"}', schemas) == ('{"name": "Ada"}', [])
    for cut in range(len(text)):
        for damaged in (text[:cut], text[:cut] + text[cut + 1 :]):
            assert all(type(each.arguments) is dict for each in tools.parse(damaged, schemas)[1])
