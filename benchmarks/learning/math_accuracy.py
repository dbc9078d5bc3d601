"""How often the reward `math` errs on real text, beside math-verify's own extraction.

    python -m benchmarks.learning.math_accuracy gsm8k FOLDER
    python -m benchmarks.learning.math_accuracy sample answers.jsonl
    python -m benchmarks.learning.math_accuracy answers answers.jsonl

`sample` writes the demo model's responses to easy sums. Read them, give each line `"right": true`
or `false`, and `answers` compares the reward with those verdicts.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from math_verify import parse, verify

from rollmesh import RewardSample
from rollmesh.rewards.builtin.math import math_reward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Their answers are a + b, a * b and a, in turn.
QUESTIONS = (
    "What is {a} + {b}?",
    "What is {a} times {b}?",
    "Calculate {c} - {b}.",
    "Tom has {a} apples and buys {b} more. How many apples does he have now?",
    "A box holds {a} pens. How many pens are in {b} boxes? Answer briefly.",
    "Ann had {c} dollars and spent {b}. How much is left? End with the answer.",
)
LAST_LINES = (
    "#### {}",
    "\\boxed{{{}}}",
    "The answer is {}.",
    "**Final answer:** ${}",
    "R: {}",
    "-> {}",
    "所以答案是{}。",
    "Die Antwort lautet {}.",
    "",
)


class Case(NamedTuple):
    kind: str
    response: str
    label: str
    is_right: bool
    is_cut: bool = False
    prompt: str = ""


def published(path: Path) -> Iterator[Case]:
    """Each solution against its own label, and against another number that it mentions."""
    for row in map(json.loads, path.read_text().splitlines()):
        working, label = re.sub(r"<<.*?>>", "", row["answer"]).split("#### ")
        value = float(label.replace(",", ""))
        numbers = re.findall(r"\d+(?:\.\d+)?", working.replace(",", ""))
        wrong = [f"{value + 1:g}", *(number for number in numbers if float(number) != value)][-1]
        for line in LAST_LINES:
            response, kind = working + line.format(label), line.format("N") or "no last line"
            yield Case(kind, response, label, is_right=True, prompt=row["question"])
            yield Case(kind, response, wrong, is_right=False, prompt=row["question"])


def labelled(path: Path) -> Iterator[Case]:
    for row in map(json.loads, path.read_text().splitlines()):
        is_cut = row["finish_reason"] == "length"
        kind = "cut off" if is_cut else "finished"
        yield Case(kind, row["response"], str(row["label"]), row["right"], is_cut, row["prompt"])


def report(cases: Iterable[Case], *, show: bool) -> None:
    counts: dict[str, Counter[tuple[str, bool]]] = {}
    for case in cases:
        ending = "length" if case.is_cut else "stop"
        ours = math_reward(RewardSample(case.prompt, case.response, [], case.label, {}, [], ending))
        alone = verify(parse(case.label), parse(case.response))
        count = counts.setdefault(case.kind, Counter())
        count["all", case.is_right] += 1
        count["math", case.is_right] += ours != case.is_right
        count["math-verify", case.is_right] += alone != case.is_right
        if show and ours != case.is_right:
            print(f"{ours:g} against {case.label}: {case.response[-300:]!r}")
    for kind, count in counts.items():
        errors = (
            f"{name} refuses {count[name, True]} of {count['all', True]} right, "
            f"accepts {count[name, False]} of {count['all', False]} wrong"
            for name in ("math", "math-verify")
        )
        print(f"{kind}: {'; '.join(errors)}")


def sample(prompts: int, responses: int, tokens: int) -> Iterator[dict[str, object]]:
    """A prompt is read once, and a response leaves the batch when it ends."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    numbers = random.Random(1)
    torch.manual_seed(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    rows = []
    for index, question in enumerate(QUESTIONS * prompts):
        a, b = numbers.randint(2, 12), numbers.randint(2, 9)
        label = (a + b, a * b, a)[index % 3]
        rows.append({"prompt": question.format(a=a, b=b, c=a + b), "label": label})
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    output = model(**batch, logits_to_keep=1)
    cache, logits, mask = output.past_key_values, output.logits, batch["attention_mask"]
    kept = torch.arange(len(rows)).repeat_interleave(responses)
    live, logits = [(rows[index], []) for index in kept], logits[kept]
    for step in range(tokens):
        top = logits[:, -1].topk(50)
        drawn = top.indices.gather(1, (top.values / 0.8).softmax(-1).multinomial(1))
        going = []
        for index, ((row, ids), token) in enumerate(zip(live, drawn[:, 0].tolist(), strict=True)):
            if token != tokenizer.eos_token_id:
                ids.append(token)
            if len(ids) == step or len(ids) == tokens:
                ending = "stop" if len(ids) == step else "length"
                yield row | {"response": tokenizer.decode(ids), "finish_reason": ending}
            else:
                going.append(index)
        if not going:
            return
        live, kept = [live[index] for index in going], kept[going]
        cache.batch_select_indices(kept)
        mask = torch.nn.functional.pad(mask[kept], (0, 1), value=1)
        logits = model(drawn[going], attention_mask=mask, past_key_values=cache).logits
        kept = torch.arange(len(live))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["gsm8k", "sample", "answers"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--show", action="store_true", help="print each of the reward's errors")
    arguments = parser.parse_args()
    if arguments.what == "sample":
        with arguments.path.open("x", buffering=1) as file:
            file.writelines(f"{json.dumps(row)}\n" for row in sample(4, 8, 56))
    elif arguments.what == "gsm8k":
        report(published(arguments.path / f"{arguments.split}.jsonl"), show=arguments.show)
    else:
        report(labelled(arguments.path), show=arguments.show)


if __name__ == "__main__":
    main()
