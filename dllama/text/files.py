"""Reading the text files that users give."""

import sys
from pathlib import Path

from dllama.errors import UsageError


def read_text(path: str | Path) -> str:
    """A UTF-8 file, or standard input for "-", without its BOM and with plain line ends."""
    name = "standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{name} is not UTF-8 text (byte {error.start}); save it as that"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
