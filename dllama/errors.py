"""The errors that users see: one line that names the cause and, if there is one, the cure."""


class DllamaError(Exception):
    """A failure at run time: a lost worker or device, a full disk. The command exits with 1."""


class UsageError(DllamaError, ValueError):
    """A mistake in what the user gave: a flag, a file, a prompt. The command exits with 2."""


class ContextFull(UsageError):
    """A prompt that is longer than the context."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"the prompt has {tokens} tokens but the context holds {context}; "
            "shorten it, or raise --max-seq-len"
        )
        self.tokens, self.context = tokens, context


class InvalidField(UsageError):
    """A mistake in one named field of a request."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class TextOnly(UsageError):
    """A model that has no vision tower, as opposed to one that cannot be used."""

    def __init__(self, more: str = "") -> None:
        super().__init__(f"this model reads only text{more}")


class NoRoom(UsageError):
    """A node's devices cannot hold its part of a plan, though they might with smaller pools."""


class RequestFailed(DllamaError):
    """Ends one request, and leaves the others in its step unharmed."""


class WorkerLost(DllamaError):
    """A worker that died, froze or was cut off. The engine recovers from this one."""

    def __init__(self, address: str, reason: str) -> None:
        super().__init__(f"worker {address} {reason}")
        self.address, self.reason = address, reason


class WorkerFailed(WorkerLost):
    """A worker that is stuck, or reported an error of its own, such as a lost GPU."""

    def __init__(self, address: str, cause: str) -> None:
        super().__init__(address, f"failed: {cause}")
        self.args = (f"worker {address}: {cause}",)


class WorkerFull(WorkerFailed):
    """A worker's `NoRoom`."""


class ClusterDown(DllamaError):
    """The nodes that are there cannot run the model. A later try may find more."""


def not_implemented(feature: str) -> UsageError:
    return UsageError(f"{feature} is not implemented; `dllama show --help` lists what is")


def adapter_for_model() -> UsageError:
    return UsageError("this is an adapter; give it with --lora, and its model with --model")


def reason_for(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "the CPU ran out of memory"
    return str(error) or type(error).__name__
