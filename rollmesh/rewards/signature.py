"""Sees that a function takes the arguments of its style, without calling a user's code."""

import inspect

from rollmesh.errors import InputError
from rollmesh.rewards.adapters.styles import Answer, Call, arguments_for
from rollmesh.rewards.registry import BUILT_INS
from rollmesh.rewards.types import RewardSample, SampleContext

_SAMPLE = RewardSample("", "1", [], "1.0", {}, [], "stop")
_ANSWER = Answer(_SAMPLE, SampleContext("", [], "", "", max_new_tokens=2**31), {})


def require_fitting(call: Call) -> None:
    try:
        signature = inspect.signature(call.function)
    except ValueError:
        raise InputError("it is not a Python function") from None
    positional, named = arguments_for(call, [_ANSWER])
    likely = _likely_style(signature)
    hint = f"; it looks written for {likely}" if likely else ""
    # Only a real row has the columns that these two ask for.
    takes_columns = call.style in ("trl", "areal")
    try:
        (signature.bind_partial if takes_columns else signature.bind)(*positional, **named)
        if call.style == "native" and likely == 'style = "trl"':
            raise TypeError("it would get no list of texts")
        if call.style == "trl" and not (named.keys() - call.kwargs.keys()):
            raise TypeError("it takes none of those")
    except TypeError as error:
        raise InputError(f"{_misfit(call, signature)}: {error}{hint}") from None
    if call.function in BUILT_INS.values():
        # This tries its kwargs, and has `math` import its library before any clock runs.
        try:
            call.function(*positional, **named)
        except ValueError as error:
            raise InputError(str(error)) from None


def _misfit(call: Call, signature: inspect.Signature) -> str:
    if call.function in BUILT_INS.values():
        own = [name for name, p in signature.parameters.items() if p.kind is p.KEYWORD_ONLY]
        return f"its kwargs are {', '.join(own) or 'none'}"
    s = "s" if call.is_group else ""
    usual = {
        "native": f"sample{s}",
        "trl": "prompts=..., completions=..., **columns",
        "verl": f"data_source{s}=..., solution_str{s}=..., ground_truth{s}=..., extra_info{s}=...",
        "slime": f"args, sample{s}",
        "areal": "prompt, completions, prompt_ids, completion_ids, **row",
    }
    arguments = ", ".join([usual[call.style], *(f"{key}=..." for key in call.kwargs)])
    return f"it is called with ({arguments}), which does not fit {signature}"


def _likely_style(signature: inspect.Signature) -> str | None:
    names = list(signature.parameters)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if "solution_strs" in names:
        return 'style = "verl" with mode = "group"'
    if "solution_str" in names:
        return 'style = "verl"'
    if names[:1] == ["args"]:
        return 'style = "slime"'
    if names[2:3] == ["prompt_ids"]:
        return 'style = "areal"'
    if takes_any and names[0] in ("prompts", "completions", "completion_ids"):
        return 'style = "trl"'
    return None
