"""The overlong filter's bound on bytes, against rendering and tokenizing every prompt."""

import json
import random
import re
import tracemalloc
from importlib.resources import files

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers as tf
from tokenizers import Tokenizer as Core
from tokenizers import models, pre_tokenizers, trainers

from rollmesh.config.sections.data import DataSection
from rollmesh.data.chat.messages import tool_call
from rollmesh.data.dataset import load_run_data
from rollmesh.data.example import Example, Origin
from rollmesh.data.length_filter import LengthFilter
from rollmesh.data.prompts import PromptBuilder
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.generation.proto_convert import message_from_proto
from tests.support.jobs import write_rows
from tests.support.models import CONFIGS, TEMPLATE

WORDS = [
    "the",
    "of",
    "a",
    "hens",
    "12",
    "caf\u00e9",
    "\u4e2d",
    '"',
    ".",
    "\n",
    "",
    "<end>",
    "/long",
]
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE
TEMPLATES = {
    "plain": WITH_TOOLS,
    "trims": WITH_TOOLS.replace("m.content", "m.content | trim"),
    "escapes": WITH_TOOLS.replace("m.content", "m.content | tojson(ensure_ascii=true)"),
    "repeats": WITH_TOOLS + "{{ messages[-1].content }}",
    "branches": WITH_TOOLS
    + "{% if '/long' in messages[0].content %}"
    + "x y " * 40
    + "{% endif %}",
    "none": None,
}


def sentence(chance):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, 30))) + chance.choice(["a", "a "])


def with_merges(job, template, *, across_spaces=False):
    """A model whose tokens span several bytes, as real ones do."""
    core = Core(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=not across_spaces)
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    chance = random.Random(0)
    core.train_from_iterator([sentence(chance) for _ in range(100)], trainer)
    folder = job.folder / "model"
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    tokenizer.save_pretrained(folder)
    CONFIGS["llama"]().save_pretrained(folder)
    return Tokenizer(str(folder)), tokenizer


@pytest.mark.parametrize(
    ("template", "across_spaces"), [*((name, False) for name in TEMPLATES), ("plain", True)]
)
def test_exactly_the_examples_whose_final_ids_are_too_many_are_dropped(
    job, template, across_spaces
):
    tokenizer, reference = with_merges(job, TEMPLATES[template], across_spaces=across_spaces)
    chance, rows, lengths = random.Random(1), [], []
    for index in range(300):
        roles = chance.choice([["user"], ["user"], ["user", "assistant", "user"]])
        messages = [{"role": role, "content": sentence(chance)} for role in roles]
        tools = chance.choice([None, None, [{"name": "add"}], [{"name": sentence(chance)}]])
        prompt = messages if template != "none" and index % 2 else messages[0]["content"]
        rows.append({"prompt": prompt, "label": index, "tools": tools})
        text = prompt
        if template != "none":
            chat = messages if index % 2 else messages[:1]
            options = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
            text = reference.apply_chat_template(chat, **options)
        lengths.append(len(reference.encode(text)))
    write_rows(job.folder / "train.jsonl", rows)
    for limit in sorted(lengths)[30::85]:
        config = job.load(f"data.max_prompt_tokens={limit}", unset=["eval"])
        training = load_run_data(config, tokenizer).training
        kept = [index for index, length in enumerate(lengths) if length <= limit]
        assert [example.label for example in training.examples] == kept
        assert training.overlong_count == 300 - len(kept) > 0


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "llama3_1"])
def test_a_prompt_one_token_too_long_is_found_whatever_the_template_seeks_in_it(job, name):
    source = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer, _ = with_merges(job, source)
    prompts = PromptBuilder(DataSection(path="unused"), tokenizer)
    sought = re.findall(r"""with\(["']([^"']+)|["']([^"' ]+)["'] in """, source)
    for text in {"a", *map("".join, sought)}:
        for roles in (["user"], ["system", "user"]):
            messages = [{"role": role, "content": text} for role in roles]
            example = Example(messages, None, {}, Origin("", "", "", ""), 1)
            length = len(tokenizer.encode(prompts.render(example)))
            assert LengthFilter(length - 1, prompts, "").overlong([example]) == {0: str(length)}
            assert LengthFilter(length, prompts, "").overlong([example]) == {}


def test_the_system_prompt_and_tool_schemas_count_and_no_rows_left_is_bad_input(job):
    tokenizer, _ = with_merges(job, WITH_TOOLS)
    tools = json.dumps([{"name": "add", "description": "x y " * 30}])
    rows = [{"prompt": "a", "label": 1, "tools": given} for given in (tools, "a hammer", tools)]
    write_rows(job.folder / "train.jsonl", rows)

    def load(*settings):
        config = job.load("data.max_prompt_tokens=40", *settings, unset=["eval"])
        return load_run_data(config, tokenizer).training

    assert (load().overlong_count, load("data.tools_key=").overlong_count) == (2, 0)
    with pytest.raises(InputError, match="all 3 prompts are longer"):
        load("data.system_prompt=" + "x y " * 30)


def test_the_nulls_that_arrow_adds_never_reach_the_template(job):
    tokenizer, _ = with_merges(job, "{{ messages | tojson }}\n{{ tools | tojson }}")
    calls = [tool_call("1", "add", {"x": 1}), tool_call("2", "add", {"y": 2})]
    call = {"role": "assistant", "content": "", "tool_calls": calls}
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "tools": [{"properties": {"x": "int"}}]},
        {"prompt": [{"role": "user", "content": "b"}, call], "tools": [{"name": "add"}]},
    ]
    pq.write_table(pa.Table.from_pylist(rows), job.folder / "a.parquet")
    data = load_run_data(job.load("data.path=a.parquet", "data.label_key="), tokenizer)
    for example, given in zip(data.training.examples, rows, strict=True):
        shown = [json.loads(line) for line in data.prompts.render(example).splitlines()]
        assert shown == [given["prompt"], given["tools"]]
        sent = data.prompts.to_proto(example)
        assert [message_from_proto(message) for message in sent.messages] == given["prompt"]
        assert json.loads(sent.template_kwargs_json) == {"tools": given["tools"]}


def test_many_examples_are_neither_held_nor_rendered_one_by_one(job, monkeypatch):
    tokenizer, _ = with_merges(job, TEMPLATE)
    rows = [{"prompt": f"{n} " + "the hens " * 20, "label": n} for n in range(20_000)]
    write_rows(job.folder / "train.jsonl", rows)
    config, render, rendered = job.load(unset=["eval"]), tokenizer.render, []
    monkeypatch.setattr(tokenizer, "render", lambda *given: rendered.append(1) or render(*given))
    tracemalloc.start()
    try:
        training = load_run_data(config, tokenizer).training
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(training.examples), training.examples[-1].label) == (20_000, 19_999)
    assert len(rendered) < 10
    assert held < 50 * len(rows)


@pytest.mark.parametrize("word", ["hens", "the hens ", "\u4e2d"])
def test_a_huge_prompt_is_dropped_with_only_its_start_tokenized(job, monkeypatch, word):
    tokenizer, _ = with_merges(job, TEMPLATE)
    prompts = [word * (10**7 // len(word.encode())), "a"]
    write_rows(job.folder / "train.jsonl", [{"prompt": text, "label": 1} for text in prompts])
    lengths, read = tokenizer.lengths, []
    monkeypatch.setattr(tokenizer, "lengths", lambda t: read.extend(map(len, t)) or lengths(t))
    tokenizer.context_length = 131_072
    training = load_run_data(job.load(unset=["eval"]), tokenizer).training
    assert ([example.prompt for example in training.examples], training.overlong_count) == (
        ["a"],
        1,
    )
    assert max(read) < 50_000 and sum(read) < 1_000_000


def test_a_text_of_long_tokens_that_just_fits_is_not_taken_for_huge(job):
    tokenizer, _ = with_merges(job, TEMPLATE)
    tokenizer._tokenizer.add_tokens(["-" * 30])
    text = "-" * 30 * 5000
    (length,) = tokenizer.lengths([text])
    assert length == 5000
    assert not tokenizer.is_far_longer(text, length)
    assert tokenizer.is_far_longer(text, length // 2)


def test_a_rows_own_template_arguments_count_towards_its_length(job):
    tokenizer, _ = with_merges(job, TEMPLATE)
    marks = [None, {"mark": "x y " * 40}, {"mark": ">"}] * 4
    rows = [{"prompt": "a", "label": n, "chat_template_kwargs": m} for n, m in enumerate(marks)]
    write_rows(job.folder / "train.jsonl", rows)
    config = job.load("data.max_prompt_tokens=70", unset=["eval"])
    kept = load_run_data(config, tokenizer).training.examples
    assert [example.label for example in kept] == [n for n in range(12) if n % 3 != 1]
