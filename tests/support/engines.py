"""Engines on the tiny models, in f32, where batching and splitting change no token."""

import random
from contextlib import closing

import numpy as np

from dllama.engine.engine import Engine
from dllama.engine.options import Options, checked
from dllama.engine.sampling import Sampling
from dllama.engine.setup import open_model
from dllama.models.synthetic import random_checkpoint
from support.tiny_models import TinyModel


def tiny_engine(name="llama", file="", **changes):
    model = TinyModel(name, file)
    options = checked(model.options | {"accelerator": "0", "nthreads": 1} | changes, Options)
    return closing(Engine(open_model(model.path, options), options))


def random_engine(config, **changes):
    """On random weights."""
    exact = {"kv_type": "f32", "max_seq_len": 512, "accelerator": "0", "nthreads": 1}
    checkpoint = random_checkpoint(config.family, config, "f32")
    return closing(Engine(checkpoint, checked(exact | changes, Options)))


def random_prompt(length, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(3, 300) for _ in range(length)]


def last_logits(engine, tokens):
    """Of the last two rows."""
    known = [token % engine.runner.spec.choosable for token in tokens]
    return np.concatenate(list(engine.score(known, len(known) - 2)))


def request_for(engine, prompt, count, **sampling):
    return engine.continuation(prompt, Sampling(**{"seed": 1} | sampling), count, ignore_eos=True)


def run_together(engine, requests):
    """Returns their tokens."""
    for request in requests:
        engine.add(request)
    while engine.scheduler.requests:
        engine.step()
    return [request.tokens for request in requests]


def record_steps(engine):
    steps, submit = [], engine.runner.submit
    engine.runner.submit = lambda step, x: (steps.append(step), submit(step, x))
    return steps
