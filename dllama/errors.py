"""The errors that users see: one line that names the cause and, if there is one, the cure."""


class DllamaError(Exception):
    """A failure at run time: a lost worker or device, a full disk. The command exits with 1."""


class UsageError(DllamaError, ValueError):
    """A mistake in what the user gave: a flag, a file, a prompt. The command exits with 2."""
