import pytest

from tests.slow_list import COLLECTED, read_entries, stale_entries


def test_every_entry_of_the_slow_list_matches_a_test(pytestconfig):
    if pytestconfig.getoption("lf", False) or any("::" in argument for argument in pytestconfig.args):
        pytest.skip("only some tests of a file were collected")
    assert stale_entries(read_entries(), pytestconfig.stash[COLLECTED]) == [], "update tests/slow.txt"


def test_a_renamed_file_function_or_parameter_makes_an_entry_stale():
    file = "tests/test_docs.py"
    current = [file, f"{file}::test_a", f"{file}::test_a[1]", "tests/test_dataset.py::test_not_collected"]
    stale = [f"{file}::test_a[2]", f"{file}::test_b", "tests/test_gone.py"]
    assert stale_entries(current + stale, [f"{file}::test_a[1]"]) == stale
