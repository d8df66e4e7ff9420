"""World's vocabulary file, in which each line has an id, a Python literal and its length in bytes.

RWKV's own reader runs each literal with `eval`. This one admits only what `repr` writes.
"""

import re
from pathlib import Path

from dllama.errors import UsageError
from dllama.text.files import read_text
from dllama.text.vocabulary import Vocabulary
from dllama.text.world import world_vocabulary

FIRST_LINE = re.compile(rb"""(?:\xef\xbb\xbf)?\s*\d+[ \t]+b?['"]""")

_LINE = re.compile(r"""(\d{1,9})[ \t]+(b?)('.+'|".+")[ \t]+(\d{1,9})""")
_ESCAPE = r"""\\(?:[\\'"tnr]|x[0-9a-fA-F]{2})"""
_WIDE_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"
_BODIES = {
    (prefix, quote): re.compile(rf"(?:[^\\{quote}]|{escapes})+")
    for prefix, escapes in [("b", _ESCAPE), ("", f"{_ESCAPE}|{_WIDE_ESCAPE}")]
    for quote in "'\""
}


def read_world_file(path: Path) -> Vocabulary:
    spellings: list[bytes] = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line := line.strip():
            try:
                spellings.append(_spelling(line, len(spellings) + 1))
            except UsageError as error:
                raise UsageError(
                    f"line {number} of the World vocabulary {path} {error}; download it again"
                ) from None
    if not spellings:
        raise UsageError(f"the World vocabulary {path} has no tokens; download it again")
    return world_vocabulary(spellings)


def _spelling(line: str, token: int) -> bytes:
    if not (match := _LINE.fullmatch(line)):
        raise UsageError(f"is not an id, a quoted token and a length: {line[:40]!r}")
    stated_id, prefix, quoted, length = match.groups()
    if int(stated_id) != token:
        raise UsageError(f"has the id {stated_id} where {token} is due")
    if (spelling := _literal_bytes(prefix, quoted)) is None:
        raise UsageError(f"has a malformed token: {prefix + quoted[:40]!r}")
    if len(spelling) != int(length):
        raise UsageError(f"gives the length {length} for a token of {len(spelling)} bytes")
    return spelling


def _literal_bytes(prefix: str, quoted: str) -> bytes | None:
    body = quoted[1:-1]
    if not _BODIES[prefix, quoted[0]].fullmatch(body) or (prefix and not body.isascii()):
        return None
    try:
        if "\\" in body:
            body = body.encode("latin-1", "backslashreplace").decode("unicode_escape")
        return body.encode("latin-1" if prefix else "utf-8")
    except UnicodeError:  # a surrogate, or a code beyond Unicode
        return None
