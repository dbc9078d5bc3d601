"""From a config's files to examples and their prompts."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmesh.config.load import load_config
from rollmesh.data.dataset import load_run_data
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError, InvalidArgument
from rollmesh.generation.proto_convert import message_from_proto
from tests.support.jobs import write_rows
from tests.support.models import BOS, TEMPLATE, make_tokenizer
from tests.support.tools import ROOT

CLEAN = (
    '{"prompt": "caf\u00e9\u2028bar", "label": "007", "n": 18}\n{"prompt": "b", "label": [1.0]}\n'
)


def load(job, *settings, unset=()):
    config = job.load(*settings, unset=unset)
    return load_run_data(config, Tokenizer(config.model.source))


def with_template(job, tiny, template):
    folder = shutil.copytree(tiny.folder("llama"), job.folder / "model")
    (folder / "chat_template.jinja").unlink()
    make_tokenizer(template).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n \n\ufeff").encode(),
        CLEAN.strip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(job, data):
    (job.folder / "train.jsonl").write_bytes(data)
    assert [
        (example.prompt, example.label, example.metadata) for example in load(job).training.examples
    ] == [
        ("caf\u00e9\u2028bar", "007", {"n": 18}),
        ("b", [1.0], {}),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"prompt": "a", "label": }', "not valid JSON"),
        (b'["a", "b"]', "one JSON object"),
        (
            b'{"question": "a", "label": 1}',
            "no key 'prompt'; the keys there are 'question', 'label'",
        ),
        (b'{"prompt": "a", "gold": 1}', "no key 'label'.*data.label_key"),
        (b'{"prompt": "a", "Label": 1, "LABEL": 2}', "both 'Label' and 'LABEL'"),
        (b'{"prompt": 5, "label": 1}', "must be a string or a list"),
        (b'{"prompt": "", "label": 1}', "is empty"),
        (b'{"prompt": [{"from": "human"}], "label": 1}', 'needs a "role"'),
        (b'{"prompt": "a", "label": NaN}', "NaN is not a JSON number"),
        (b'{"prompt": "\\ud800", "label": 1}', "surrogate"),
        (b'{"prompt": "caf\xe9", "label": 1}', "not UTF-8"),
        (b'{"prompt": "a", "label": ' + b"[" * 5000, "nests"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_named_by_file_and_line(job, line, words):
    (job.folder / "test.jsonl").write_bytes(CLEAN.encode() + b"\n" + line)
    with pytest.raises(InputError, match=f"test.jsonl, line 4: .*{words}"):
        load(job)


def test_keys_reach_into_objects_and_several_files_are_joined(job):
    for name in ("train", "test"):
        write_rows(job.folder / f"{name}.jsonl", [{"q": name, "gold": {"answer": 18}}])
    paths = "data.path=['train.jsonl', 'test.jsonl']"
    keys = "data.prompt_key=q", "data.label_key=gold.answer"
    examples = load(job, paths, *keys, unset=["eval"]).training.examples
    assert [(example.prompt, example.label) for example in examples] == [
        ("train", 18),
        ("test", 18),
    ]
    assert load(job, "data.prompt_key=q", "data.label_key=").training.examples[0].label is None


@pytest.mark.parametrize(
    ("settings", "rendered"),
    [
        ([], "user: train row 0<end>assistant:"),
        (["data.system_prompt=Hi"], "system: Hi<end>user: train row 0<end>assistant:"),
        (["data.chat_template_kwargs.mark=>"], "user: train row 0<end>assistant>"),
        (["data.chat_template=false"], "train row 0"),
        (["data.chat_template=false", "data.system_prompt=Hi"], "Hi\n\ntrain row 0"),
    ],
)
def test_each_data_key_shapes_the_prompt(job, settings, rendered):
    data = load(job, *settings)
    assert data.prompts.render(data.training.examples[0]) == rendered


def test_a_message_list_travels_unchanged_and_keeps_its_own_system_message(job):
    messages = [
        {"role": "system", "content": "Own"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {}}]},
    ]
    write_rows(job.folder / "train.jsonl", [{"prompt": messages, "label": 1}])
    data = load(job, "data.system_prompt=Hi")
    prompt = data.prompts.to_proto(data.training.examples[0])
    assert [message_from_proto(message) for message in prompt.messages] == messages


def test_without_a_template_a_string_is_used_as_it_is_and_messages_are_refused(job, tiny):
    model = f"model.name={with_template(job, tiny, None)}"
    data = load(job, model)
    assert data.prompts.to_proto(data.training.examples[0]).text == "train row 0"
    write_rows(
        job.folder / "train.jsonl", [{"prompt": [{"role": "user", "content": "a"}], "label": 1}]
    )
    with pytest.raises(InputError, match=r"line 1: .* no chat template"):
        load(job, model)


@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE])
def test_chat_and_plain_prompts_start_with_exactly_one_bos(job, tiny, template):
    tokenizer = Tokenizer(str(with_template(job, tiny, template)))
    for text in (tokenizer.render([{"role": "user", "content": "a"}], {}), "plain", "<bos>plain"):
        ids = tokenizer.encode(text)
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_a_request_cannot_bring_a_template_of_its_own(tiny):
    with pytest.raises(InvalidArgument, match="'chat_template' cannot be passed"):
        Tokenizer(str(tiny.folder("llama"))).render([], {"chat_template": "{{ 6 * 7 }}"})


def test_a_prompts_length_is_that_of_its_final_ids(job):
    # BOS, "user: ", "train row 9", the end token and "assistant:". Later rows have one more.
    limit = f"data.max_prompt_tokens={1 + 6 + 11 + 1 + 10}"
    training = load(job, limit).training
    assert (len(training.examples), training.overlong_count) == (10, 40)
    with pytest.raises(InputError, match="line 11: the prompt has 30 tokens"):
        load(job, limit, "data.on_overlong=error")
    with pytest.raises(InputError, match="all 50 prompts are longer"):
        load(job, limit, "data.system_prompt=Hi")
    with pytest.raises(InputError, match=r"sampling\.max_new_tokens leaves of the model's 512"):
        load(job, "sampling.max_new_tokens=500")


def test_the_gsm8k_example_reads_both_layouts_from_the_folder_that_is_set(tmp_path, tiny):
    for layout in ("original", "verl"):
        (tmp_path / layout).mkdir()
    for split in ("train", "test"):
        original = {"question": f"Two and two, to {split}?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"}
        chat = [{"role": "user", "content": original["question"]}]
        verl = {"prompt": chat, "reward_model": {"style": "rule", "ground_truth": "4"}}
        write_rows(tmp_path / "original" / f"{split}.jsonl", [original])
        write_rows(tmp_path / "original" / f"{split}_socratic.jsonl", [original])
        pq.write_table(pa.Table.from_pylist([verl]), tmp_path / "verl" / f"{split}.parquet")
    for layout, label in (("original", original["answer"]), ("verl", "4")):
        settings = [f"data.folder={tmp_path / layout}", f"model.name={tiny.folder('llama')}"]
        config = load_config(ROOT / "examples" / "gsm8k" / "config.toml", settings)
        data = load_run_data(config, Tokenizer(config.model.source))
        for split, dataset in {"train": data.training, **data.evaluations}.items():
            (example,) = dataset.examples
            assert example.label == label
            assert f"user: Two and two, to {split}?<end>" in data.prompts.render(example)
