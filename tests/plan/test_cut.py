"""Any model, in any formats and any shares: each part holds its share, and no more than fits."""

import random
from itertools import combinations, pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from dllama.cluster.checks import check_shard
from dllama.errors import DllamaError, UsageError
from dllama.graph.shard import Span
from dllama.graph.weight_formats import FORMATS
from dllama.models.blocks.rwkv_channel_mix import RwkvChannelMix
from dllama.models.spec import ModelSpec
from dllama.models.stack import build_shard
from dllama.models.synthetic import SHAPES, random_checkpoint
from dllama.plan.choose import Planner
from dllama.plan.cut import cut_for_devices, cut_model
from dllama.plan.fitting import Plan, fit_context
from dllama.plan.footprint import footprint
from dllama.plan.options import DeviceOptions
from dllama.plan.survey import Capacity, Link, Speed, Survey
from support.shapes import LLAMA, RECURRENT, big_mixture
from support.tiny_models import slow

POINTS = 0.03
RANKS = {
    "rwkv6": {"blend_rank": 32, "decay_rank": 64},
    "rwkv7": {"decay_rank": 96, "rate_rank": 96, "gate_rank": 256, "value_rank": 64},
}


def random_spec(rng, most_layers=12):
    """As wide as released models, so that their units are as fine."""
    dim, layers = rng.choice([2048, 2560, 4096]), rng.randint(4, most_layers)
    vocab, kind = rng.choice([32000, 65536, 151936]), rng.choice(["dense", "mixture", *RECURRENT])
    if kind in RECURRENT:
        first, later = RECURRENT[kind].layers[:2]
        mix = RwkvChannelMix(hidden=4 * dim, gated=first[1].gated)
        wide = {"head_size": 64} if kind != "rwkv4" else {}
        wide |= RANKS.get(kind, {})
        first, later = (replace(layer[0], **wide) for layer in (first, later))
        first = replace(first, value_rank=0) if kind == "rwkv7" else first
        blocks = [(time_mix, mix) for time_mix in (first, *[later] * layers)]
        config = replace(RECURRENT[kind], dim=dim, vocab=vocab, layers=tuple(blocks))
    else:
        heads = {"heads": rng.choice([16, 32, 48]), "kv_heads": rng.choice([2, 8]), "head_dim": 128}
        sizes = {"hidden": rng.choice([3, 4]) * dim}
        if kind == "mixture":
            hidden, experts = rng.choice([(512, 256), (768, 128), (1536, 64), (14336, 8)])
            sizes = {"hidden": hidden, "experts": experts, "active_experts": rng.choice([2, 8])}
        windows = {"window": 512, "windowed_layers": (0, 2)} if rng.random() < 0.3 else {}
        decoder = replace(LLAMA, dim=dim, layers=layers, vocab=vocab, **heads, **sizes, **windows)
        config = decoder.config()
    kinds = rng.sample(sorted(FORMATS), rng.randint(1, 3))

    def format_of(name):
        return rng.choice(kinds) if config.tensors[name].kind == "matrix" else "f16"

    formats = random_checkpoint(kind, config, format_of).formats
    return ModelSpec(config, formats, 1024, vocab - rng.choice([0, 250]), "q80")


def random_shares(rng, most=9):
    shares = [rng.choice([0, 1, 1, 1, rng.uniform(0.05, 8)]) for _ in range(rng.randint(1, most))]
    shares.insert(rng.randrange(len(shares)), 1)
    return np.array(shares) / sum(shares)


def held(spec, shards):
    """What each one's device is really given."""
    graphs = [None if shard.is_empty else build_shard(spec, shard).graph for shard in shards]
    return np.array([sum(w.nbytes for w in g.weights.values()) if g else 0 for g in graphs])


def error(spec, shards, shares):
    sizes = held(spec, shards)
    return np.abs(sizes / sizes.sum() - shares).max()


def assert_tile(spans, whole):
    edges = [(span.start, span.stop) for span in spans if span]
    assert [whole.start, *(stop for _, stop in edges)] == [*(a for a, _ in edges), whole.stop]


@pytest.mark.parametrize("seed", range(60))
def test_a_tensor_cut_meets_its_shares(seed):
    rng = random.Random(seed)
    spec, shares = random_spec(rng), random_shares(rng)
    shards = cut_model(spec, "tensor", shares)
    assert error(spec, shards, shares) <= POINTS
    assert [not shard.is_empty for shard in shards] == [share > 0 for share in shares]
    for kind, whole in enumerate(spec.whole.units):
        assert_tile([shard.units[kind] for shard in shards], whole)
    assert_tile([shard.vocab for shard in shards], spec.whole.vocab)

    node, fraction = shards[shares.argmax()], rng.choice([1 / 32, 1 / 3, 0.5, 0.9])
    check_shard(spec, node)
    devices = cut_for_devices(spec, node, DeviceOptions(fraction=fraction), [1])
    half_a_unit = 0.5 / max(map(len, node.units))  # a node may have only a few
    assert error(spec, devices, [1 - fraction, fraction]) <= max(POINTS, half_a_unit)
    for kind, whole in enumerate(node.units):
        assert_tile([shard.units[kind] for shard in devices], whole)


@pytest.mark.parametrize("seed", range(20))
def test_a_pipeline_cut_is_as_near_its_shares_as_layers_allow(seed):
    rng = random.Random(seed)
    spec, shares = random_spec(rng, most_layers=10), random_shares(rng, most=3)
    shards, count = cut_model(spec, "pipeline", shares), len(spec.config.layers)
    assert_tile([shard.layers for shard in shards], spec.whole.layers)
    assert [not shard.is_empty for shard in shards] == [share > 0 for share in shares]

    def layer(index):
        vocab = spec.whole.vocab if index == count - 1 else Span(0, 0)
        return replace(spec.whole, layers=Span(index, index + 1), vocab=vocab)

    sizes, wanted = held(spec, map(layer, range(count))), shares[shares > 0]
    best = min(
        np.abs(
            [sizes[a:b].sum() / sizes.sum() for a, b in pairwise([0, *cut, count])] - wanted
        ).max()
        for cut in combinations(range(1, count), len(wanted) - 1)
    )
    assert error(spec, shards, shares) <= best + 1e-3


def survey(memories, speeds):
    links = dict.fromkeys(combinations(range(len(speeds)), 2), Link(1e-4, 118e6))
    capacities = [Capacity(int(memory), int(memory)) for memory in memories]
    return Survey(capacities, [Speed(2e10 * s, 1e11 * s) for s in speeds], [0] * len(speeds), links)


@pytest.mark.parametrize("seed", [*range(6), *slow(range(6, 20))])
def test_a_plan_is_found_where_there_is_room_and_never_overfills_a_node(seed):
    rng = random.Random(seed)
    spec, shares = random_spec(rng), random_shares(rng, most=5)
    memories = [1.1 * footprint(spec, shard).memory for shard in cut_model(spec, "tensor", shares)]
    measured = survey(memories, [rng.uniform(0.2, 5) for _ in shares])
    plan = Planner(spec, measured).choose(None, None, None)
    for shard, memory in zip(cut_model(spec, plan.split, plan.shares), memories, strict=True):
        assert footprint(spec, shard).memory <= memory

    scarce = survey(0.99 * footprint(spec, spec.whole).weights * shares, [1] * len(shares))
    plan = Planner(spec, scarce).choose(None, None, None)
    with pytest.raises(UsageError, match="does not fit"):
        fit_context(spec, plan, scarce.capacities, ["node"] * len(shares), fixed=True)


def test_four_nodes_hold_a_quarter_each_of_experts_that_have_three_blocks():
    spec = big_mixture()
    sizes = held(spec, cut_model(spec, "tensor", [1] * 4))
    assert sizes.max() / sizes.min() < 1.001


@pytest.mark.parametrize("kind", ["q4_0", "q4_k"])
@pytest.mark.parametrize("shares", [[31, 1], [20, *[1] * 6], [1] * 8], ids=str)
def test_what_every_shard_repeats_does_not_swell_a_small_share(kind, shares):
    model = random_checkpoint("rwkv", SHAPES["rwkv7-1.5b"], kind)
    spec = ModelSpec(model.config, model.formats, 1024, model.config.vocab)
    assert error(spec, cut_model(spec, "tensor", shares), np.divide(shares, sum(shares))) <= POINTS


def test_three_nodes_share_every_expert():
    spec = big_mixture()
    for shard in cut_model(spec, "tensor", [1] * 3):
        weights = build_shard(spec, shard).graph.weights
        assert {weight.experts for name, weight in weights.items() if "_exps" in name} == {128}


def test_a_prediction_comes_from_the_cut_and_not_from_the_shares():
    config = replace(LLAMA, dim=4096, hidden=14336, layers=2).config()
    spec = ModelSpec(config, random_checkpoint("two", config, "q4_0").formats, 1024, config.vocab)
    planner = Planner(spec, survey([1e12] * 2, [1, 0.1]))
    even, uneven = (planner.predict(Plan("pipeline", (x, 1 - x))) for x in (0.5, 0.9))
    assert even == uneven  # a layer each


def test_whole_layers_on_one_nodes_gpu_are_planned_for_full_steps():
    spec = replace(big_mixture(), context=1024)
    _, on_gpu = cut_for_devices(spec, spec.whole, DeviceOptions(gpu_layers=24), [1])
    assert footprint(spec, on_gpu, spec.whole).scratch == footprint(spec, spec.whole).scratch


@pytest.mark.parametrize("gpu_shares", [[1], [2, 1]], ids=str)
@pytest.mark.parametrize("expert_share", [0, 0.3])
def test_gpus_beside_experts_in_ram_hold_all_of_their_nodes_shared_expert(gpu_shares, expert_share):
    config = SHAPES["glm-4.7-flash"]
    spec = ModelSpec(config, random_checkpoint("", config, "q4_0").formats, 1024, config.vocab)
    options = DeviceOptions(cpu_moe=True, expert_share=expert_share)

    def channels(shard):
        weight = build_shard(spec, shard).graph.weights.get("blk.1.ffn_up_shexp.weight")
        return weight.rows if weight else Span(0, 0)

    for node in (spec.whole, *cut_model(spec, "tensor", [2, 1])):
        on_cpu, *on_gpus = cut_for_devices(spec, node, options, gpu_shares)
        assert not channels(on_cpu) and all(map(channels, on_gpus))
        assert_tile([*map(channels, on_gpus)], channels(node))
        assert not replace(on_cpu, units=on_cpu.dense, dense=on_gpus[0].dense).is_empty
        with pytest.raises(DllamaError, match="lies outside the model"):
            check_shard(spec, on_gpus[0])


def test_the_footprint_counts_logits_and_the_experts_scratch():
    spec = big_mixture()
    scratch, config = footprint(spec, spec.whole).scratch, spec.config
    headless = footprint(spec, replace(spec.whole, vocab=Span(0, 0))).scratch
    assert scratch - headless == 4 * spec.logit_rows * config.vocab
    assert headless > 4 * 512 * 8 * (768 + config.dim)
