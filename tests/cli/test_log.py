"""A repeating error is counted, and does not flood the log."""

import logging
import sys
from contextlib import nullcontext

import pytest

from dllama import progress
from dllama.cli.log import RepeatFilter
from dllama.server.errors import ApiError
from dllama.server.record import Record


def passed(entries, level=logging.ERROR, error=None):
    """The lines that get through, of (time, text) from one place in the code."""
    gate, lines = RepeatFilter(), []
    for moment, text in entries:
        failure = error and (type(error), error, None)
        record = logging.LogRecord("dllama", level, "a.py", 1, text, None, failure)
        record.created = 1e9 + moment
        if gate.filter(record):
            lines.append(record.getMessage())
    return lines


def test_an_error_that_repeats_for_a_day_takes_a_line_an_hour_and_is_counted():
    lines = passed((second, "100% full") for second in range(0, 86400, 2))
    assert lines[:6] == ["100% full"] * 5 + ["100% full (25 more like this were left out)"]
    assert lines[-1] == "100% full (1799 more like this were left out)"
    assert len(lines) < 40


def test_an_error_whose_text_varies_is_held_back_too():
    assert len(passed((n / 100, f"port {n} failed") for n in range(5000))) == 60


def test_a_flood_of_one_status_hides_no_other(caplog):
    caplog.handler.addFilter(gate := RepeatFilter())
    for number, status in enumerate([404] * 70 + [500]):
        Record("GET", f"/{number}", status=status, error=ApiError(status, "no")).write(False)
    caplog.handler.removeFilter(gate)
    assert len(caplog.messages) == 61 and "/70 500" in caplog.messages[-1]


def test_a_traceback_is_shown_once():
    assert passed([(n, "it failed") for n in range(50)], error=OSError()) == ["it failed"]


def test_a_flood_hides_neither_another_error_nor_its_own_return_nor_plain_news():
    flood = [(0, "one")] * 100
    assert passed([*flood, (1, "two")])[-1] == "two"
    assert passed([*flood, (9999, "one"), (9999, "one")])[-1] == "one"
    assert len(passed([*flood, (9999, "one"), (9999, "one")])) == 7
    assert len(passed(flood, logging.INFO)) == 100


@pytest.mark.parametrize("on_terminal", [False, True])
def test_slow_work_gets_a_bar_only_on_a_terminal(caplog, monkeypatch, on_terminal):
    """The bar's library would add 3 MiB to a server, at its first slow repair."""
    shown = []
    caplog.set_level(logging.INFO, "dllama")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(progress, "_bar", lambda *_: nullcontext(shown.append))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    with progress.progress("Loading", 3) as advance:
        advance(1)
        advance(2)
    assert shown == [1, 3] * on_terminal
    assert ("Loading took " in caplog.text) != on_terminal
