"""Each built-in reward, called directly."""

import random
import sys

import pytest
from trl.rewards import get_soft_overlong_punishment

from rollmesh import RewardSample
from rollmesh.rewards.builtin.format import overlong, regex, tagged_format
from rollmesh.rewards.builtin.math import math_reward
from rollmesh.rewards.builtin.text_match import exact_match, token_f1
from rollmesh.rewards.types import SampleContext

SOLUTION = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nThat is 9 * 200 = $1,800.\n#### 1,800"


def sample(response="", label=None, length=2):
    return RewardSample("prompt", response, [], label, {}, [1] * length, "stop")


def context(prompt="", max_new_tokens=None):
    return SampleContext(prompt, [], "", "", max_new_tokens=max_new_tokens)


@pytest.mark.parametrize("label", [SOLUTION, "1800", 1800, 1800.0, r"So it is $\boxed{1800}$."])
@pytest.mark.parametrize(
    "template",
    [
        "{}",
        r"9 eggs give \boxed{{{}}}, after 3 days.",
        r"First \boxed{{7}}. No: $\boxed{{\${}}}$",
        r"\boxed{{{} \text{{ dollars}}}}",
        "#### Step 1\nTake 9.\n#### {}\nThat took 2 steps.",
        "#### 1. Count\nShe has 9.\n#### 2. Multiply\nShe makes ${}.",
        "<think>Is it 7? \\boxed{{7}}</think><answer> {} dollars </answer>",
        "The answer is ${}, for 9 eggs.",
        "**Final answer:** {}\n\nChecked 2 times.",
        "Answer: 9 eggs * 200 = {} dollars",
        "The final answer is:\n\\[\n{}\n\\]",
        "She makes **${}** in 1 day.",
        "At $200 for each of 9 eggs she makes ${}.",
        "So $x = {}$.",
        "9 * 200 = {}",
        "So she makes 9 * 200 = {} dollars in 1 day.",
        "Answer: She has 16 - 7 = 9 eggs. Her pay(in dollars) is {}.",
        "The answer is {}, since x = 9.",
    ],
)
def test_math_finds_the_final_answer_however_it_is_marked(template, label):
    answers = ("1800", "1,800", "1800.00", "1801", "18000", "-1800")
    scores = [math_reward(sample(template.format(answer), label)) for answer in answers]
    assert scores == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("response", "label", "score"),
    [
        (r"\boxed{5}", "5", 1),
        (r"\boxed 5.", 5, 1),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        ("It is 1/2 of them", 0.5, 1),
        (r"The answer is $\frac{\sqrt{2}}{2}$.", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{1 + 2x}", "2x + 1", 1),
        (r"\boxed{1}", "2x + 1", 0),
        (r"\boxed{(1, 2]}", "$(1,2]$", 1),
        (r"\boxed{\{2, 1\}}", r"\{1, 2\}", 1),
        ("The answer is B.", "B", 1),
        (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
        ("She lost, so \u22123", "#### -3", 1),
        ("7", "007", 1),
        ("0.00001", 1e-5, 1),
        ("It is 25%.", 25, 1),
        ("4", [3, 4], 1),
        ("<think>5</think>I do not know.", 5, 0),
        (r"\boxed{4} or \boxed{5} or \boxed{6}", 5, 0),
        (r"\boxed{4, 5, 6}", 5, 0),
        (r"\boxed{5", 5, 0),
        ("", 5, 0),
    ],
)
def test_math_compares_values(response, label, score):
    assert math_reward(sample(response, label)) == score


@pytest.mark.parametrize("template", ["{}", r"\boxed{{{}}}", "#### {}", "The answer is ${}$"])
def test_math_gives_code_nothing_and_never_runs_it(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in (
        "print(5)",
        "eval('2+3')",
        "open('ran', 'w') and 5",
        "__import__('pathlib').Path('ran').touch() or 5",
        "import sys; sys.ran = 5",
    ):
        assert math_reward(sample(template.format(code), 5)) == 0, code
    # This spelling gets past the search for code, and so reaches the parser.
    math_reward(sample(template.format("open ('ran', 'w')"), 5))
    assert not [*tmp_path.iterdir()] and "ran" not in vars(sys)


def test_regex_finds_a_pattern_or_compares_what_it_captures():
    anchored = r"^<a>.*</a>$"
    assert [regex(sample(text), pattern=anchored) for text in ("<a>\n</a>", "<a></a>!")] == [1, 0]
    for text, score in (("A: 3, no, A: 4", 1), ("A: 4, no, A: 3", 0), ("4", 0)):
        assert regex(sample(text, 4), pattern=r"A: (\d)", extract=True) == score


@pytest.mark.parametrize(
    ("prompt", "response", "score"),
    [
        ("", "<think>a\nb</think>\n<answer>c</answer>\n", 1),
        ("assistant: <think>\n", "a</think><answer>c</answer>", 1),
        ("assistant: <think>\n", "<think>a</think><answer>c</answer>", 0),
        ("", "a</think><answer>c</answer>", 0),
        ("", "<answer>c</answer><think>a</think>", 0),
        ("", "<think>a</think>so<answer>c</answer>", 0),
        ("", "<think>a</think><answer>c</answer><answer>d</answer>", 0),
        ("", "<think>a</think><answer>c</answer> and more", 0),
    ],
)
def test_format_wants_each_block_once_and_in_order(prompt, response, score):
    assert tagged_format(sample(response), context(prompt)) == score


def test_format_may_allow_text_after_the_last_block():
    texts = ("<think>a</think> 4", "so <think>a</think> 4")
    scores = [tagged_format(sample(t), context(), tags=["think"], text_after=True) for t in texts]
    assert scores == [1, 0]


def test_the_overlong_penalty_equals_trls():
    generator = random.Random(0)
    for _ in range(200):
        limit = generator.randint(1, 40)
        buffer, length = generator.randint(1, limit), generator.randint(0, 50)
        (expected,) = get_soft_overlong_punishment(limit, buffer)([[1] * length])
        answer = sample(length=length)
        assert overlong(answer, context(max_new_tokens=limit), buffer=buffer) == expected
        assert (
            overlong(answer, context(max_new_tokens=7), buffer=buffer, max_tokens=limit) == expected
        )


@pytest.mark.parametrize(
    ("response", "label", "match", "f1"),
    [
        (" Julia.", "julia", 1, 1),
        ("Julia bought chairs", "Julia", 0, 0.5),
        ("b a", "a b", 0, 1),
        ("", "Julia", 0, 0),
        ("18.", 18, 1, 1),
        ("-5", "5", 0, 0),
        ("1.5", "15", 0, 0),
        ("1,000", 1000, 1, 1),
        ("+", "-", 0, 0),
        ("$1,234,567.", 1234567.0, 1, 1),
        ("**Julia**, `yes`", "Julia yes", 1, 1),
        *[(wrong, "5", 0, 0) for wrong in (".5", "-.5", "-$5")],
        *[(wrong, "23", 0, 0) for wrong in ("2+3", "2^3", "2-3", "2,3", "[2,3]", "2:3")],
        ("x<3", "x>3", 0, 0),
        ("x+1", "x-1", 0, 0),
        ("C#", ["C", "C++"], 0, 0),
        ("\u201cRome\u201d", ["Roma", "Rome"], 1, 1),
    ],
)
def test_built_ins_compare_words(response, label, match, f1):
    assert (exact_match(sample(response, label)), token_f1(sample(response, label))) == (match, f1)
