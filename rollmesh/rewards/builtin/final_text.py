"""What a response gives as its answer. Every built-in reads it from here."""

import re
from collections.abc import Sequence

from rollmesh.rewards.types import RewardSample, SampleContext

_TAG_NAMES = ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think", "scratchpad")
# Patterns for the start and the end of a block of reasoning.
_REASONING = (
    *((f"(?i:<{name}>)", f"(?i:</{name}>)") for name in _TAG_NAMES),
    (r"\[THINK\]", r"\[/THINK\]"),
    ("◁think▷", "◁/think▷"),
    (r"<\|channel>(?:thought)?", r"<channel\|>"),
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"),
    (r"<\|content_thinking\|>", r"<\|content_text\|>"),
    (r"<\|channel\|>(?:analysis|commentary)", r"<\|channel\|>final.{0,40}?<\|message\|>"),
    (r"to=self<\|message\|>", r"to=user<\|message\|>"),
)
_OPENING = re.compile("|".join(f"({start})" for start, _ in _REASONING))
_CLOSINGS = [re.compile(end) for _, end in _REASONING]
_TURN_END = (
    r"<[|\uff5c](?:im_end|eot|eot_id|eom_id|return|endoftext|end_of_text|end_of_turn|user"
    r"|END_OF_TURN_TOKEN|end▁of▁sentence)[|\uff5c]>|\[\|endofturn\|\]"
    r"|<\|end\|>(?!<\|start\|>assistant)"
    r"|<(?:/s|eos|seed:eos|end_of_turn|end_of_utterance|turn\||/assistant)>"
)
_MARK = re.compile("|".join([_OPENING.pattern, *(end for _, end in _REASONING)]))
_MARK_OR_TURN_END = re.compile(f"{_MARK.pattern}|(?P<turn_end>{_TURN_END})")
_CONTROL = re.compile(rf"<[|\uff5c][\w▁]+[|\uff5c]>|<pad>|{_TURN_END}")
_ANY_TAG = re.compile(r"<(?!br\b)[|\uff5c/]?[A-Za-z][^\s<>]*>|\[/INST\]")
_ANSWER_BLOCK = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_OPEN_ANSWER = re.compile(r"(?:<answer>|\\boxed\{)\Z")


def final_text(sample: RewardSample, context: SampleContext | None = None) -> str:
    """The reply without control tokens. Of one with `<answer>` blocks, the last block's content."""
    context = context or SampleContext.without_model(sample)
    text = _CONTROL.sub("", reply_text(sample, context))
    for token in context.special_tokens:
        if "answer" not in token.lower():
            text = text.replace(token, "")
    return _last_block(text)


def label_answer(label: str) -> str:
    """The answer in a label, which may be a whole response with its reasoning and its tags."""
    return _last_block(outside_reasoning(label))


def reply_text(
    sample: RewardSample, context: SampleContext | None = None, *, one_turn: bool = True
) -> str:
    """What follows the reasoning, up to a stop string or, with `one_turn`, a token that ends it."""
    context = context or SampleContext.without_model(sample)
    if sample.messages and sample.messages[-1].get("tool_calls"):
        # The episode stopped at a call, whose arguments are no answer.
        return str(sample.messages[-1].get("content") or "")
    earlier_turns = context.raw_response[: max(0, context.raw_response.rfind(sample.response))]
    last = {} if isinstance(sample.prompt, str) or earlier_turns else [{}, *sample.prompt][-1]
    prefill = str(last.get("content")) if last.get("role") == "assistant" else ""
    lead = _left_open(context.rendered_prompt + earlier_turns, prefill)
    return outside_reasoning(lead + _before_stop(sample.response, context.stop), one_turn=one_turn)


def outside_reasoning(text: str, *, one_turn: bool = False) -> str:
    """The last text outside a block of reasoning. It is empty if a block never ends."""
    found, start = "", 0
    while mark := (_MARK_OR_TURN_END if one_turn else _MARK).search(text, start):
        before, start = text[start : mark.start()], mark.end()
        if mark.lastgroup == "turn_end":
            return before if before.strip() else found
        if not mark.lastindex:
            # An end alone: the prompt had opened the block.
            found = ""
        elif end := _CLOSINGS[mark.lastindex - 1].search(text, start):
            found, start = before if before.strip() else found, end.end()
        else:
            return ""
    return text[start:] if text[start:].strip() else found


def without_ending(sample: RewardSample, context: SampleContext) -> str:
    """The whole response, less the stop string or the token that ended it."""
    return re.sub(rf"(?:{_TURN_END})\s*\Z", "", _before_stop(sample.response, context.stop))


def _last_block(reply: str) -> str:
    return str([reply, *_ANSWER_BLOCK.findall(reply)][-1]).strip().removeprefix("<answer>")


def _before_stop(text: str, stops: Sequence[str]) -> str:
    """The text up to its stop string. One such as `</answer>` stays, since it closes a block."""
    for stop in stops:
        # A stop token's text may also stand earlier, within other tokens.
        start = len(text) - len(stop) if text.endswith(stop) else text.find(stop)
        closes = stop == "}" or (stop.startswith("</") and not _CONTROL.match(stop))
        if start >= 0:
            text = text[: start + len(stop) * closes]
    return text


def _left_open(prompt: str, prefill: str) -> str:
    """The tag that the template or a prefill opened, and that the response continues."""
    if answer := _OPEN_ANSWER.search(prompt.rstrip()[-10:]):
        return answer[0]
    for opening in list(_OPENING.finditer(prompt))[-1:]:
        before, after = prompt[: opening.start()], prompt[opening.end() :].strip()
        after = after.removeprefix("<|message|>")
        # An instruction names a tag within a sentence, or in a turn that then ends.
        starts_block = not after or re.search(r"(?:^|[\n>\]]|Assistant:) *\Z", before[-20:])
        is_in_turn = opening[0] in prefill or (starts_block and not _ANY_TAG.search(after))
        if is_in_turn and not _MARK.search(after):
            return opening[0]
    return ""
