"""What the built-ins take for a response's answer, and which answers they accept."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from transformers.utils.chat_template_utils import render_jinja_template

from rollmesh import RewardSample
from rollmesh.config.sections.reward import RewardSection
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.generation.proto_convert import reward_to_proto
from rollmesh.rewards.allowlist import RewardAllowlist
from rollmesh.rewards.builtin.format import regex, tagged_format
from rollmesh.rewards.builtin.math import math_reward
from rollmesh.rewards.builtin.text_match import exact_match, token_f1
from rollmesh.rewards.pool import RewardPool
from rollmesh.rewards.types import SampleContext
from rollmesh.v1 import Group, Sample
from rollmesh_rollout.request import parse_request
from rollmesh_rollout.scoring import GroupScorer
from tests.support.models import END, TAG
from tests.support.requests import request


def sample(response, label, prompt="prompt", finish_reason="stop"):
    return RewardSample(prompt, response, [], label, {}, [], finish_reason)


def scores(response, label="12", prompt="", **more):
    """Of `math`, `exact_match`, `token_f1` and an extracting `regex`, if they all agree."""
    given = sample(response, label), SampleContext(prompt, [], response, response, **more)
    found = {reward(*given) for reward in (math_reward, exact_match, token_f1)}
    (score,) = found | {regex(*given, pattern=r"\d+", extract=True)}
    return score


@pytest.mark.parametrize(
    ("start", "end"),
    [
        *((f"<{tag}>", f"</{tag}>") for tag in ("think", "thinking", "reasoning", "seed:think")),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_is_never_the_answer(start, end):
    for prompt, opened in (("", start), (f"<|assistant|>{start}\n", ""), (f"Q\n{start}Well,", "")):
        assert scores(f"{opened}Is it 7?{end}\n\n12", prompt=prompt) == 1
        assert scores(f"{opened}Is it 12?{end}\n\n7", prompt=prompt) == 0
        for unfinished in ("12", r"Try 7, no. Try \boxed{12}, hmm, but then", f"12{end}"):
            assert scores(opened + unfinished, prompt=prompt) == 0
    assert scores(f"7{end}12") == 1


@pytest.mark.parametrize(
    "prompt",
    [
        "Reason within <think> and </think>. What is 7 + 5?",
        "Begin with <think> if you need to. What is 7 + 5?",
        "<|im_start|>user\nBegin with\n<think><|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ],
)
def test_a_tag_that_a_prompt_only_names_opens_nothing(prompt):
    assert scores("12", prompt=prompt) == 1


def test_a_prefill_may_open_reasoning_in_the_middle_of_a_line():
    prefill = [{"role": "assistant", "content": "Step by step. <think>Let me"}]
    texts = (" try 12", " try 7</think>12")
    assert [math_reward(sample(text, 12, prefill)) for text in texts] == [0, 1]


def test_published_templates_keep_their_reasoning_apart():
    asked = [{"role": "user", "content": "How many?"}]
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Is it 7? No, 9 more")
    with_reasoning = 0
    for name in (
        *("qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "gptoss", "gemma", "cohere2", "phi4"),
        *("diffusion_gemma", "mistral_large_4", "muse_glimmer", "inkling", "laguna_v4", "llama3"),
    ):
        template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
        prompt, whole = (
            render_jinja_template(
                [messages],
                chat_template=template,
                add_generation_prompt=messages is asked,
                bos_token="<s>",
                eos_token="</s>",
            )[0][0].partition("How many?")[2]
            for messages in (asked, [*asked, {"role": "assistant", "content": "12", **thought}])
        )
        assert whole.startswith(prompt), name
        response = whole.removeprefix(prompt)
        assert scores(response, prompt=prompt) == 1, name
        if "9 more" in response:
            with_reasoning += 1
            assert scores(response.partition(" more")[0], "9", prompt) == 0, name
    assert with_reasoning == 10


def test_what_ends_a_response_is_no_part_of_its_answer():
    assert scores("12\nQuestion:", stop=["\nQuestion:"]) == 1
    assert scores("<answer>12</answer>", stop=["</answer>"]) == 1
    assert scores("12<fin>", special_tokens=["<fin>"]) == 1
    assert scores("12</answer>", prompt="Assistant: <answer>") == 1
    assert scores("12}", prompt=r"So it is \boxed{") == 1
    assert scores("<answer>12</answer><reasoning>It is plain.</reasoning>") == 1
    for end in ("<|im_end|>", "<|eot_id|>", "</s>", "<end_of_turn>\n", "<|im_end|>\nuser\nAnd?"):
        assert scores(f"12{end}") == 1
    tagged = sample("<think>a</think><answer>b</answer><|im_end|>\nQ:", "")
    assert tagged_format(tagged, SampleContext("", [], "", "", stop=["\nQ:"])) == 1


async def test_a_worker_tells_the_built_ins_what_they_need(tiny, tmp_path):
    tokenizer = Tokenizer(str(tiny.folder("llama")))
    four, stop = (tokenizer.encode(text)[len(tokenizer.encode("")) :] for text in ("4", "\nQ:"))

    async def score_group(table, *samples, **sampling):
        reward = RewardSection(**table)
        asked = request(label_json='"4"', **{f"sampling__{k}": v for k, v in sampling.items()})
        asked.reward.CopyFrom(reward_to_proto(reward))
        run = SimpleNamespace(value=SimpleNamespace(steps=1))
        scorer, group = (
            GroupScorer(pool, RewardAllowlist([reward]), tokenizer, run),
            Group(samples=samples),
        )
        await scorer.score(asked, parse_request(asked, tokenizer, scorer.allowlist), group)
        return [sampled.reward if sampled.HasField("reward") else None for sampled in group.samples]

    def sampled(ids, mask=(), **more):
        text, spans = tokenizer.decode_response(ids), [{"end": len(ids)}]
        ended = {"finish_reason": "FINISH_REASON_STOP", "version_spans": spans}
        return Sample(token_ids=ids, text=text, loss_mask=mask, **ended, **more)

    def episode(*runs, **more):
        """Sampled and inserted tokens, in turn."""
        mask = [index % 2 == 0 for index, length in enumerate(runs) for _ in range(length)]
        return sampled(four * len(mask), mask, **more)

    async with RewardPool(tmp_path, max_concurrent=1) as pool:
        samples = [sampled(four + stop), sampled([TAG, *four, END]), sampled(four + stop[:2])]
        assert await score_group({"function": "exact_match"}, *samples, stop=["\nQ:"]) == [1, 1, 0]
        samples = [sampled(four + stop[1:2])]
        assert await score_group(
            {"function": "exact_match"}, *samples, stop_token_ids=stop[1:2]
        ) == [1]

        table = {"function": "overlong", "kwargs": {"buffer": 16}}
        samples = [episode(40, 50, 40), episode(56, 50, 4)]
        assert await score_group(table, *samples, max_new_tokens=64) == [0, -0.5]
        table["kwargs"]["max_tokens"] = 100
        samples = [episode(40, 50, 40, episode=0), episode(12, episode=0)]
        assert await score_group(table, *samples, max_new_tokens=64) == [-0.5, -0.5]


def test_the_arguments_of_a_last_tool_call_are_no_answer():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add"}}]}
    assert math_reward(replace(sample("<tool_call>12</tool_call>", 12), messages=[call])) == 0


@pytest.mark.parametrize(
    ("response", "label", "match", "f1"),
    [
        ("<think>\n\n</think>\n\nJulia", "Julia", 1, 1),
        (r"\boxed{\text{Julia}}", "<answer>Julia</answer>", 1, 1),
        *[
            (same, "18.0", 1, 1)
            for same in ("18", "18.00", "\uff11\uff18", "\u0661\u0668", "1.8e1")
        ],
        ("0.00001", 0.00001, 1, 1),
        ("0.5", ".50", 1, 1),
        ("\u22123", -3, 1, 1),
        ("1\u202f000", 1000, 1, 1),
        ("1,00,000", 100000, 1, 1),
        ("1" * 40, "1" * 39 + "2", 0, 0),
        ("180", "18", 0, 0),
        ("7", "007", 0, 0),
        ("2²", "22", 0, 0),
        ("Café", "Cafe\u0301", 1, 1),
        ("Café", "Cafe", 0, 0),
        ("首都是北京", "北京", 0, 4 / 7),
        ("北京。", "北京", 1, 1),
        ("上海", "北京", 0, 0),
        ("東京です", "東京", 0, 2 / 3),
        ("서울입니다", "서울", 0, 4 / 7),
        ("คือไทย", "ไทย", 0, 2 / 3),
    ],
)
def test_words_are_compared_in_any_script_and_numbers_by_value(response, label, match, f1):
    given = sample(response, label)
    assert (exact_match(given), token_f1(given)) == (match, pytest.approx(f1))


@pytest.mark.parametrize(
    "template",
    [
        *(f"Six threes.\n{lead}{{}}" for lead in ("R: ", "A: ", "-> ", "=> ", "→ ", "> ", "∴ ")),
        *("所以答案是{}。", "答案\uff1a{}", "6乘3等于{}个。", "答えは{}です。", "정답은 {}입니다."),
        *(
            "Ответ: {}",
            "La réponse est {}, soit 6 fois 3.",
            "Also sind es {} Äpfel.",
            "{} ✅",
            "{}!",
        ),
        "There are {} pens in 6 boxes.",
        "She has {} apples (6 * 3).",
        "6 * 3 -> {}",
        "A: She has 6 * 3 = {} dollars.",
        '```json\n{{"answer": {}}}\n```',
        "6 * 3 = {}\nThese are the two factors.",
        "The answer is the product of 6 and 3, which is {}.",
        "So {} is the value of $n$.",
        "1. Take 6.\n2. Triple it to get {}.\n3. Done.",
        "The answer is not 17, it is {}.",
        "The answer is {0}, or {0}.0.",
        "So it is {}.\n\nAsk me if you need one more.",
        "```\n{}\n```",
    ],
)
def test_math_finds_an_unmarked_answer(template):
    answers = ("18", "\uff11\uff18", "19", "-18", "180")
    assert [math_reward(sample(template.format(a), "18")) for a in answers] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"\boxed{3.2 \times 10^{-19}}", "3.2e-19", r"1.6 \times 10^{-19}"),
        (r"\boxed{0.0000002}", r"2 \cdot 10^{-7}", "0.0000004"),
        (r"\boxed{0.0000002}", 2e-7, 0),
        (r"\boxed{(0.0000002, 1)}", "(2e-7, 1)", "(0.0000004, 1)"),
        (r"\boxed{\frac{1}{2^{99}}}", "2^{-99}", r"\frac{1}{2^{100}}"),
        (r"\boxed{0.333333}", r"\frac{1}{3}", "0.3"),
        ("It holds 6.02 \xd7 10²³ atoms.", "6.02e23", "6.02e22"),
        (r"\boxed{2, 3, 5}", "x = 2 or x = 3 or x = 5", "5"),
        (r"\boxed{5}", "x = 5", "x = 2 or x = 3 or x = 5"),
        (r"\boxed{3}", "3 square feet", "2 and 3"),
        (r"\boxed{30}", "It takes 2 * 15 = 30 minutes.", "2 hours 30 minutes"),
        (r"\boxed{2}", r"2 \text{ cm}^2", r"2 \text{ hours } 30 \text{ minutes}"),
        (r"\boxed{2}", "2 km", "2ab"),
        (r"\boxed{2}", "2.0", "at least 2"),
        (r"So $\boxed{2}$ and $\boxed{3}$.", "3, 2", "3"),
        ("The answer is 2 or 3.", "2, 3", "2"),
        ("So x = 2 or x = 3.", "2或3", "3"),
        (r"\boxed{x + c}", "c + x", "x + t"),
        (r"\boxed{\textbf{(C)}\ 14}", "C", "B"),
        (r"\boxed{\textbf{(C)}\ 14}", "14", r"\textbf{(B)}\ 15"),
        (r"\boxed{\text{(C) 14}}", "(C)", "15"),
        (r"\boxed{\text{E}}", r"\textbf{(E)}\ 14", "A"),
        ("The answer is C) 14 apples.", "C", "D"),
        ("The answer is C because 7 + 7 = 14.", "C", "D"),
        ("7 + 7 = 14, so we pick (C).", "C", "D"),
        ("The correct answer is option C.", "C", "D"),
        ("答案是C。", "C", "D"),
        (r"It is \frac{3}{4} of them.", 0.75, 4),
        ("That makes 2½ cups.", 2.5, 2),
        ("The side is 2√3 long.", r"\sqrt{12}", 3),
        ("La réponse est 3,5.", 3.5, 5),
        ("Es kostet 1.800,50 Euro.", 1800.5, 50),
        ("Il reste 1 800 euros.", 1800, 800),
        (r"\boxed{1{,}800}", 1800, 800),
        ("It is 12.5%.", 0.125, 125),
        ("It is 12.5%.", 12.5, 12),
        ("It costs $1.8 million.", 1800000, 1.8),
        ("Six times seven equals forty-two.", 42, 2),
        ("答案是一百零八。", 108, 8),
        (r"\boxed{18个}", 18, 8),
    ],
)
def test_math_reads_a_value_in_any_spelling(response, right, wrong):
    assert [math_reward(sample(response, label)) for label in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("response", "label"),
    [
        (r"\boxed{(A) (B) (C)}", "A"),
        ("The answer is (A) or (B).", "A"),
        (r"\boxed{4} or \boxed{5}", 5),
        (r"\boxed{5 \text{ or maybe } 6 \text{ apples}}", 5),
        ("7 + 5", 12),
        (r"\boxed{7+5}", 12),
        ("You ask about 7 + 5.", 5),
    ],
)
def test_math_gives_nothing_for_a_hedge_or_the_question(response, label):
    assert math_reward(sample(response, label, "What is 7 + 5?")) == 0


def test_math_prefers_a_number_that_the_question_did_not_give():
    assert math_reward(sample("He has 12 now that he bought 5.", 12, "He has 7 and buys 5.")) == 1


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("12", 1),
        ("7 + 5 = 12. To check this, we", 1),
        ("#### 12\nQuestion: A farm has 3", 1),
        ("Try 7, no. Try 12, hmm, but then", 0),
        ("7 + 5 = 12. Then we add 4 and", 0),
    ],
)
def test_math_takes_no_guess_from_a_response_that_was_cut_off(response, score):
    assert math_reward(sample(response, 12, finish_reason="length")) == score


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("The answer is negative 5.", "-5", "5"),
        ("The answer is minus five.", "-5", "5"),
        ("So 9 minus 5 is 4.", "4", "-5"),
        ("答案是负3。", "-3", "3"),
        ("答案是三分之一", "1/3", "3"),
        ("答案是百分之二十", "20", "100"),
        ("答: 3天一共卖了18个。", "18", "3"),
        ("故选C", "C", "A"),
        ("The answer is two thirds.", "2/3", "2"),
        ("The answer is two and a half.", "2.5", "2"),
        ("The answer is three point one four.", "3.14", "3"),
        ("Die Antwort ist 12,5 %.", "12.5", "5"),
        ("The answer is 25°C.", "25", "26"),
        ("Answer: 12 N", "12", "13"),
        ("The point is (3, 4).", "(3,4)", "4"),
        ("Take 12 and 18.\nSo gcd(12, 18) = 6.", "6", "18"),
        ("So option C is correct.", "C", "A"),
        ("The correct answer is **B) 42**.", "42", "C"),
        ('{"answer": 14, "confidence": 0.9}', "14", "0.9"),
        ('```json\n{"final_answer": "\\\\frac{1}{2}", "steps": 3}\n```', "0.5", "3"),
        (r"$$\begin{aligned} x &= 3+4 \\ &= 7 \end{aligned}$$", "7", "4"),
        (r"\boxed{2:30}", "2:30", "1:15"),
        (r"\boxed{4:30 \text{ p.m.}}", "4:30 PM", r"4:30 \text{ a.m.}"),
        (r"\boxed{2, 3}", "x = 2 oder x = 3", "3"),
        *((r"\boxed{3}", "x=3", f"x=2 {word} x=3") for word in (r"\lor", "oder", "или", "lub")),
    ],
)
def test_math_reads_the_whole_answer_and_not_one_of_its_numbers(response, right, wrong):
    assert [math_reward(sample(response, label)) for label in (right, wrong)] == [1, 0]


@pytest.mark.parametrize("ending", ["2x", "x + 2", "2 squared", "the square root of 2", "x > 2"])
def test_a_number_within_an_expression_is_not_the_result(ending):
    assert math_reward(sample(f"So we find {ending}.", "2")) == 0


def test_words_keep_what_tells_answers_apart():
    assert exact_match(sample(r"\boxed{\frac{1}{2}}", r"\frac{1}{2}")) == 1
    assert exact_match(sample("İstanbul<pad>", "istanbul")) == 1
    assert exact_match(sample("A-", "A")) == 0
    assert token_f1(sample("GPT、BERT", "BERT")) == pytest.approx(2 / 3)
