import pytest
from pydantic import TypeAdapter

from feedline.config.compose import config_schema
from feedline.config.document import Document
from feedline.config.values import Section, setting
from scripts.dev.write_config_reference import PAGE, keys_of, with_tables, written_default

TABLE = "Before.\n<!-- keys: config -->\nstale\n<!-- end -->\nAfter.\n"


def test_the_page_is_up_to_date():
    page = PAGE.read_text(encoding="utf-8")
    assert page == with_tables(page), "run `python scripts/dev/write_config_reference.py`"


def test_each_default_on_the_page_can_be_pasted_into_a_config():
    shown = [
        key
        for key in keys_of(config_schema())
        if written_default(key).startswith("`") and not key.field.json_schema_extra
    ]
    assert len(shown) > 100
    for key in shown:
        document = Document("page")
        document.assign(f"value={written_default(key).strip('`')}")
        value = TypeAdapter(key.field.rebuild_annotation()).validate_python(document.data["value"])
        assert value == key.default, key.path


def test_a_table_follows_the_schema_and_the_text_around_it_stays():
    class Schema(Section):
        rounds: int = setting(3, "How many.")

    rows = "\n| key | default | meaning |\n|---|---|---|\n| `rounds` | `3` | How many. |\n"
    assert with_tables(TABLE, Schema) == TABLE.replace("stale", rows)


def test_a_key_without_a_description_is_refused():
    class Inner(Section):
        rounds: int = 3

    class Schema(Section):
        steps: list[Inner] | None = setting(None, "Some steps.")

    with pytest.raises(ValueError, match=r"`steps\.rounds` has no description"):
        with_tables(TABLE, Schema)


def test_a_key_without_a_table_and_a_table_without_keys_are_refused():
    with pytest.raises(ValueError, match="no table for `dataset`"):
        with_tables("")
    with pytest.raises(ValueError, match="no key belongs in the table `gone`"):
        with_tables(TABLE + TABLE.replace("config", "gone"))
