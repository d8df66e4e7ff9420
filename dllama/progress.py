"""Progress bars on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_QUIET_SECONDS = 0.5  # quick work shows no bar, and does not pay for importing one

log = logging.getLogger(__name__)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished work. Without a terminal, it logs one line."""
    started, done = time.monotonic(), 0
    show: Callable[[int], None] | None = None
    on_terminal = sys.stderr is not None and sys.stderr.isatty()

    def advance(amount: int) -> None:
        nonlocal done, show
        done += amount
        if on_terminal and show is None and time.monotonic() - started > _QUIET_SECONDS:
            show = stack.enter_context(_bar(label, total))
        if show:
            show(done)

    with ExitStack() as stack:
        yield advance
    # Not with the bar's library, which would stay in a server's memory after any slow repair.
    if not on_terminal and (seconds := time.monotonic() - started) > _QUIET_SECONDS:
        log.info("%s took %.1f s.", label, seconds)


@contextmanager
def _bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(file=sys.stderr)
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda done: bar.update(task, completed=done)
