"""docs/reference/config.md stays true to the config."""

import subprocess
import sys

from rollmesh.config.errors import table_of
from rollmesh.config.resume import MAY_CHANGE
from rollmesh.config.schema import Config
from tools.config_reference import PAGE, description, generate


def undescribed(table, prefix=""):
    for key, field in table.model_fields.items():
        if table is not Config and not description(table, key):
            yield prefix + key
        if inner := table_of(field.annotation):
            yield from undescribed(inner, f"{prefix}{key}.")


def test_every_table_and_every_key_has_a_description():
    assert list(undescribed(Config)) == []
    tables = [table_of(field.annotation) for field in Config.model_fields.values()]
    assert [table for table in tables if not table.__doc__] == []


def test_the_page_is_up_to_date():
    page = PAGE.read_text()
    assert page == generate(page), "run `make docs`"


def test_the_page_lists_every_key_under_its_table():
    sections = PAGE.read_text().split("\n## ")
    for name, field in Config.model_fields.items():
        (section,) = (text for text in sections if text.startswith((f"`[{name}]", f"`[[{name}]")))
        for key in table_of(field.annotation).model_fields:
            assert f"| `{key}` |" in section, f"{name}.{key}"


def test_the_page_lists_what_a_resume_may_change():
    section = PAGE.read_text().partition("## Resuming")[2]
    for key in MAY_CHANGE:
        assert f"`{key}`" in section or f"[{key}]" in section, key


def test_the_config_and_its_registries_load_without_torch():
    code = "import sys, rollmesh.config.load; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
