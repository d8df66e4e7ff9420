"""When a plan cuts experts inside their blocks."""

import pytest
from msgspec.structs import replace

from dllama.cluster.checks import check_piece
from dllama.cluster.messages import ProtocolError
from dllama.graph.ops import Experts
from dllama.graph.shard import Span
from dllama.models.blocks.mixture import Mixture
from dllama.models.spec import DraftShape, ModelSpec
from dllama.models.stack import build_shard
from dllama.models.synthetic import SHAPES, random_checkpoint
from dllama.node.weights import WeightPiece
from dllama.plan.cut import cut_model
from dllama.plan.fitting import Plan
from dllama.plan.footprint import footprint
from dllama.plan.quartering import quartered
from dllama.plan.survey import Capacity

CPU, GPU = Capacity(1 << 40, 1 << 40, cpu_threads=2), Capacity(1 << 40, 1 << 40)


def spec_of(downs=("q4_k", "q6_k"), **sizes):
    layer = (
        SHAPES["1b"].layers[0][0],
        Mixture(**{"hidden": 768, "experts": 128, "active": 8} | sizes),
    )
    config = replace(SHAPES["1b"], layers=(layer,) * 2, vocab=4096)
    tensors = random_checkpoint(
        "mixture", config, lambda name: downs[int(name[4])] if "down" in name else "q4_k"
    ).tensors
    return ModelSpec(config, {name: t.format for name, t in tensors.items()}, 256, 4096, "q80")


def planned(spec, shares, capacities=None, split="tensor"):
    shards = cut_model(spec, split, shares)
    return quartered(spec, Plan(split, shares), shards, capacities or [CPU] * len(shares))


@pytest.mark.parametrize(
    ("hidden", "shares", "channels"),
    [
        (768, (1, 1), [384, 384]),
        (768, (1, 1, 1, 1), [192] * 4),
        (768, (3, 1), [576, 192]),
        (768, (52, 48), [384, 384]),
        (768, (60, 40), [448, 320]),
        (768, (27, 25, 24, 24), [192] * 4),
        (512, (1, 1, 1, 1), [128] * 4),
    ],
)
def test_each_node_gets_its_channels_of_every_expert(hidden, shares, channels):
    spec, shards = planned(spec_of(hidden=hidden), shares)
    assert spec.in_quarters
    for shard, count in zip(shards, channels, strict=True):
        graph = build_shard(spec, shard).graph
        downs = [graph.weights[op.down] for op in graph.ops if isinstance(op, Experts)]
        assert [(w.format, w.experts, len(w.columns)) for w in downs] == [
            ("q4_k_quarter", 128, count),
            ("q6_k_quarter", 128, count),
        ]


@pytest.mark.parametrize(
    ("spec", "shares", "capacities", "split"),
    [
        pytest.param(spec_of(), (1, 1, 1), None, "tensor", id="blocks divide"),
        pytest.param(spec_of(), (1,) * 5, None, "tensor", id="quarters do not"),
        pytest.param(spec_of(), (54, 46), None, "tensor", id="between two quarters"),
        pytest.param(spec_of(), (48, 48, 4), None, "tensor", id="less than a quarter"),
        pytest.param(spec_of(("q4_0", "q8_0")), (1, 1), None, "tensor", id="small blocks"),
        pytest.param(spec_of(("q4_k", "q3_k")), (1, 1), None, "tensor", id="no such quarters"),
        pytest.param(spec_of(), (1, 1), [CPU, GPU], "tensor", id="a GPU"),
        pytest.param(spec_of(), (1, 1), None, "pipeline", id="a pipeline"),
    ],
)
def test_other_cuts_stay_as_they_are(spec, shares, capacities, split):
    assert planned(spec, shares, capacities, split) == (spec, cut_model(spec, split, shares))


def test_attention_is_cut_evenly_once_a_shared_expert_can_be():
    spec = spec_of(hidden=256, experts=4, active=2, shared=256)
    assert len(cut_model(spec, "tensor", (1, 1))[0].units[0]) < 16
    finer, shards = planned(spec, (1, 1))
    assert finer.in_quarters and [len(shard.units[0]) for shard in shards] == [16, 16]


def test_only_experts_may_be_asked_for_in_quarters():
    spec = spec_of()
    finer, _ = planned(spec, (1, 1))

    def ask(spec, role):
        piece = WeightPiece(f"blk.0.{role}.weight", 0, Span(0, 1), Span(64, 128))
        check_piece(spec, spec.config.tensors[piece.name].shape, piece)

    ask(finer, "ffn_down_exps")
    for refused in ((spec, "ffn_down_exps"), (finer, "attn_q")):
        with pytest.raises(ProtocolError, match="a piece outside"):
            ask(*refused)


def test_a_draft_layer_keeps_whole_blocks_for_the_roots_gpu():
    spec = spec_of()
    finer, _ = planned(replace(spec, draft_layer=DraftShape(spec.config, spec.formats)), (1, 1))
    assert finer.draft.units == spec.units != finer.units


def test_a_gpu_without_a_share_does_not_count():
    assert planned(spec_of(), (0, 1, 1), [GPU, CPU, CPU])[0].in_quarters


def test_quarters_take_two_percent_more_and_only_if_that_is_free():
    spec, shares = spec_of(), (1, 1)
    finer, shards = planned(spec, shares)
    cost, before = (
        footprint(finer, shards[1]),
        footprint(spec, cut_model(spec, "tensor", shares)[1]),
    )
    assert cost.weights / before.weights == pytest.approx(1.02, abs=0.005)
    for spare, expected in ((0, True), (-1, False)):
        tight = replace(CPU, memory=cost.memory + spare)
        assert planned(spec, shares, [CPU, tight])[0].in_quarters == expected
