"""The sampling that a model's makers recommend, checked."""

from collections.abc import Mapping
from typing import Any

from dllama.engine.options import checked
from dllama.engine.sampling import Sampling
from dllama.errors import UsageError
from dllama.library.sampling_defaults import sampling_defaults
from dllama.library.stores import Modelfile
from dllama.models.checkpoint import Checkpoint


def own_sampling(
    checkpoint: Checkpoint, modelfile: Modelfile, given: Mapping[str, Any]
) -> Sampling:
    """The user's flags lie over it. They were checked, so any fault is the model's."""
    try:
        own = sampling_defaults(checkpoint) | dict(modelfile.sampling)
        return checked({**own, **given}, Sampling)
    except UsageError as error:
        problem = f"the sampling defaults of {checkpoint.name} are unusable: {error}"
        raise UsageError(problem) from None
