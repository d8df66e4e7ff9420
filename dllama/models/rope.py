"""RoPE frequencies under each kind of context scaling."""

import math

import numpy as np
from numpy.typing import NDArray

from dllama.graph.config import RopeConfig
from dllama.graph.ops import Rope


def build_rope(config: RopeConfig, context: int) -> Rope:
    """LongRoPE picks its factors once, by the run's context, so that cached keys stay valid."""
    plain = config.theta ** (-np.arange(0, config.dims, 2) / config.dims)
    stretched = _stretched_share(config, plain)
    frequencies = plain * (1 - stretched + stretched / config.factor)
    is_long = config.long_divisors and context > config.original_context
    if divisors := config.long_divisors if is_long else config.divisors:
        frequencies = frequencies / np.array(divisors)
    return Rope(tuple(frequencies.tolist()), config.interleaved, config.magnitude)


def _stretched_share(config: RopeConfig, plain: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each pair: 0 keeps its frequency, 1 divides it by the whole factor."""
    if config.scaling == "llama3":
        turns = config.original_context * plain / (2 * math.pi)
        band = config.high_freq_factor - config.low_freq_factor
        return np.clip((config.high_freq_factor - turns) / (band or 1e-9), 0, 1)
    if config.scaling == "yarn":

        def pair_that_makes(turns: float) -> float:
            wavelengths = config.original_context / (turns * 2 * math.pi)
            return config.dims * math.log(wavelengths) / (2 * math.log(config.theta))

        low = max(math.floor(pair_that_makes(config.beta_fast)), 0)
        high = min(math.ceil(pair_that_makes(config.beta_slow)), config.dims - 1)
        return np.clip((np.arange(len(plain), dtype=np.float64) - low) / (high - low or 1e-3), 0, 1)
    return np.full(len(plain), float(config.scaling == "linear"))
