"""Run an LLM across CPU threads, GPUs and machines. What this module exports is the whole API."""

from typing import TYPE_CHECKING

from dllama.errors import DllamaError, UsageError

if TYPE_CHECKING:
    from dllama.engine.llm import LLM, load
    from dllama.engine.pieces import Piece
    from dllama.engine.reply import Reply

__all__ = ["LLM", "DllamaError", "Piece", "Reply", "UsageError", "load"]


def __getattr__(name: str) -> object:
    """Imports the engine on first use, so that a worker never loads it."""
    if name not in __all__:
        raise AttributeError(f"module 'dllama' has no attribute {name!r}")
    from dllama.engine import llm, reply

    return getattr(reply if name in ("Piece", "Reply") else llm, name)
