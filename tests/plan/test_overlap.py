"""When a mixture's step is left whole."""

from functools import cache

import pytest

from benchmarks.models import SHAPES
from dllama.graph.long_steps import MAX_LONG_ROWS
from dllama.models.spec import ModelSpec
from dllama.plan.cut import cut_model
from dllama.plan.overlap import uncut_rows
from dllama.plan.survey import Capacity, Link

GIGABIT, TEN_GIGABIT, LOOPBACK = Link(1e-4, 118e6), Link(5e-5, 1.18e9), Link(2e-5, 3e9)


@cache
def spec_of(shape):
    config = SHAPES[shape]
    formats = {
        name: "f32" if kind == "f32" else "q4_0" for name, (_, kind) in config.tensors.items()
    }
    return ModelSpec(config, formats, 256, config.vocab, "q80")


def uncut(links, threads=(2, 2, 2, 2), shape="30b-cut"):
    spec = spec_of(shape)
    shards = cut_model(spec, "tensor", (1,) * len(threads))
    offers = [Capacity(1 << 40, 1 << 40, cpu_threads=count) for count in threads]
    return uncut_rows(spec, [*zip(shards, offers, strict=True)], links)


@pytest.mark.parametrize(
    ("links", "threads", "rows"),
    [
        ([GIGABIT], (2, 2, 2, 2), 0),
        ([GIGABIT], (1, 1), 0),
        ([TEN_GIGABIT], (2, 2, 2, 2), 512),
        ([TEN_GIGABIT], (16, 16, 16, 16), 0),
        ([LOOPBACK], (2, 2, 2, 2), MAX_LONG_ROWS),
        ([LOOPBACK, TEN_GIGABIT, LOOPBACK], (2, 2, 2, 2), 512),
        ([Link(1e-3, 3e9)], (2, 2, 2, 2), 0),
    ],
)
def test_a_step_stays_whole_while_its_sums_take_less_than_reading_the_experts(links, threads, rows):
    assert uncut(links, threads) == rows


def test_no_link_is_timed_after_a_slow_one():
    links = iter([LOOPBACK, GIGABIT, TEN_GIGABIT])
    assert uncut(links) == 0
    assert list(links) == [TEN_GIGABIT]


@pytest.mark.parametrize("case", [{"shape": "1b"}, {"threads": (2, 0)}, {"threads": (2,)}])
def test_no_link_is_timed_for_a_dense_model_a_gpu_or_a_lone_node(case):
    links = iter([LOOPBACK])
    assert uncut(links, **case) == 0
    assert list(links) == [LOOPBACK]
