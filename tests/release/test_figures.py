import argparse

from benchmarks import figures


def test_the_tables_are_those_of_the_saved_rows():
    page = figures.PAGE.read_text("utf-8")
    assert "<!-- figures/gpu.csv -->\n| Machine |" in page
    assert figures.current_page() == page


def test_a_saved_row_replaces_only_that_of_its_machine_and_case(tmp_path):
    path = tmp_path / "rows.csv"
    for machine, case, speed in (
        ("a", "x, y", 1),
        ("b", "x, y", 2),
        ("a", "z", 3),
        ("a", "x, y", 4),
    ):
        table = figures.Table(argparse.Namespace(save=path, machine=machine), ["Case"], ["Speed"])
        table.add(case, speed)
    assert figures.read(path)[1:] == [["a", "x, y", "4"], ["b", "x, y", "2"], ["a", "z", "3"]]
