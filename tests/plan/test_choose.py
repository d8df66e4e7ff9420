"""What the planner makes of given speeds, memories and links."""

from itertools import combinations

import pytest
from msgspec.structs import replace

from dllama.errors import UsageError
from dllama.models.spec import ModelSpec
from dllama.models.synthetic import SHAPES, random_checkpoint
from dllama.node import machine
from dllama.node.runner import Usage, bottleneck
from dllama.plan.choose import Planner
from dllama.plan.cut import cut_model
from dllama.plan.fitting import Plan, fit_context
from dllama.plan.footprint import footprint
from dllama.plan.options import format_size
from dllama.plan.survey import Capacity, Link, Speed, Survey

GB = 1 << 30
_TENSORS = random_checkpoint("8b", SHAPES["8b"], "q4_0").tensors
SPEC = ModelSpec(SHAPES["8b"], {n: t.format for n, t in _TENSORS.items()}, 4096, 128256, "q80")
WHOLE = footprint(SPEC, SPEC.whole)
CABLE, WIFI = Link(100e-6, 118e6), Link(5e-3, 30e6)


def planner(speeds, memories=None, link=CABLE, links=(), stalls=None, pinned=()):
    """A speed of 1 is a small desktop: 5 tokens/s decoding, and 25 on a prompt."""
    nodes, memories = range(len(speeds)), memories or [16] * len(speeds)
    survey = Survey(
        [Capacity(int(m * GB), int(m * GB), node in pinned) for node, m in enumerate(memories)],
        [Speed(21e9 * speed, 100e9 * speed) for speed in speeds],
        stalls or [0] * len(speeds),
        dict.fromkeys(combinations(nodes, 2), link) | dict(links),
    )
    return Planner(SPEC, survey)


def choose(*arguments, **settings):
    return planner(*arguments, **settings).choose(None, None, None)


def assert_fits(plan, memories):
    for shard, memory in zip(cut_model(SPEC, plan.split, plan.shares), memories, strict=True):
        assert footprint(SPEC, shard).memory <= memory * GB


@pytest.mark.parametrize("count", [2, 3, 5])
def test_nearly_equal_nodes_on_cables_share_every_matmul_equally(count):
    plan = choose([1 - 0.01 * node for node in range(count)])
    assert (plan.split, plan.shares) == ("tensor", pytest.approx([1 / count] * count))


def test_each_node_makes_the_prediction_faster():
    planners = [planner([1] * count) for count in range(1, 6)]
    speeds = [p.predict(p.choose(None, None, None)).decode_tps for p in planners]
    assert speeds == sorted(set(speeds))


def test_a_slower_node_gets_a_smaller_share():
    plan = choose([1, 1 / 3])
    assert (plan.split, plan.shares) == ("tensor", pytest.approx((0.8, 0.2), abs=0.005))


def test_a_slow_link_brings_a_pipeline():
    plan = choose([1, 1], link=WIFI)
    assert plan.split == "pipeline"
    # A prompt skips the head, so equal nodes get equally many layers.
    assert [len(shard.layers) for shard in cut_model(SPEC, plan.split, plan.shares)] == [16, 16]


@pytest.mark.parametrize(
    "trouble",
    [
        {"speeds": [1, 1, 0.01]},
        {"speeds": [1, 1, 0.5], "links": {(0, 2): WIFI, (1, 2): WIFI}},
        {"speeds": [1, 1, 0.5], "links": {(1, 2): WIFI}},
        {"speeds": [1, 1, 0.3], "stalls": [0, 0, 2e-3]},
    ],
)
def test_a_node_that_would_slow_the_rest_is_left_out(trouble):
    assert choose(**trouble) == Plan("tensor", (0.5, 0.5, 0))


def test_a_quicker_prompt_is_not_bought_with_a_slow_reply():
    assert choose([1, 1 / 3], link=WIFI).shares == (1, 0)
    assert max(choose([1, 1], link=Link(25e-3, 118e6)).shares) == 1


def test_a_far_faster_worker_takes_it_all():
    assert choose([1, 60]).shares == (0, 1)


def test_a_node_whose_user_asked_for_its_gpu_is_kept():
    assert all(choose([1, 0.01], pinned=[1]).shares)


@pytest.mark.parametrize("memories", [[2, 16], [0.5, 3, 3], [1.4] * 4, [0, 2.6, 2.6]])
@pytest.mark.parametrize("link", [CABLE, WIFI])
def test_no_share_is_beyond_its_nodes_memory(memories, link):
    assert_fits(choose([4] + [1] * (len(memories) - 1), memories, link), memories)


def test_what_the_user_fixed_stays():
    assert planner([1, 1]).choose("pipeline", None, None).split == "pipeline"
    assert planner([1, 1], link=WIFI).choose(None, (0.3, 0.7), None) == Plan("pipeline", (0.3, 0.7))


def test_a_remembered_plan_gives_way_only_to_a_gain_of_15_percent():
    remembered, kept = Plan("tensor", (0.5, 0.5)), {}
    for percent in range(100, 50, -4):
        now = planner([1, percent / 100])
        old, new = (
            now.predict(p).request_seconds for p in (remembered, now.choose(None, None, None))
        )
        kept[old / new] = now.choose(None, None, remembered) == remembered
    assert all(is_kept == (gain < 1.15) for gain, is_kept in kept.items())
    assert set(kept.values()) == {True, False}


def test_a_remembered_plan_that_no_longer_fits_or_is_damaged_gives_way():
    for remembered in ((0.5, 0.5), (1.0,), (0.0, 0.0), (2.0, -1.0)):
        assert_fits(
            planner([1, 1], [16, 2]).choose(None, None, Plan("tensor", remembered)), [16, 2]
        )


def test_a_model_that_cannot_fit_is_refused_with_the_shortfall():
    plan, rooms = choose([1, 1], [2, 1]), [Capacity(2 * GB, 2 * GB), Capacity(GB, GB)]
    least = replace(SPEC, few_logits=True)
    needs = [footprint(least, shard).memory for shard in cut_model(SPEC, plan.split, plan.shares)]
    with pytest.raises(UsageError, match="does not fit") as refusal:
        fit_context(SPEC, plan, rooms, ["root", "pi"], fixed=True)
    assert f"root is {format_size(needs[0] - 2 * GB)} short" in str(refusal.value)
    assert f"pi is {format_size(needs[1] - GB)} short" in str(refusal.value)


def test_sequences_give_way_before_the_context_does():
    def fitted(kv_caches, fixed):
        room = int(WHOLE.weights + WHOLE.scratch + kv_caches * WHOLE.state)
        wanted, alone = replace(SPEC, sequences=4), Plan("tensor", (1.0,))
        spec = fit_context(wanted, alone, [Capacity(room, room)], ["root"], fixed)
        return spec.sequences, spec.context

    assert [fitted(4, True), fitted(2.5, True), fitted(0.6, False)] == [
        (4, 4096),
        (2, 4096),
        (1, 2048),
    ]


def test_logits_give_way_before_a_sequence_does():
    wanted, alone = replace(SPEC, sequences=2), Plan("tensor", (1.0,))
    need = footprint(wanted, wanted.whole).memory
    roomy, tight = (
        fit_context(wanted, alone, [Capacity(room, room)], ["root"], True)
        for room in (need, need - (50 << 20))
    )
    assert roomy == wanted and roomy.logit_rows == 128
    assert (tight.sequences, tight.context, tight.logit_rows) == (2, 4096, 8)
    again = [Capacity(need, need)], ["root"], True
    assert fit_context(tight, alone, *again) == tight  # a node has refused more
    assert fit_context(wanted, alone, *again, loaded=tight) == tight  # or it would load again


def pair_with(speed, **offered):
    """Two nodes that only together hold the model."""
    capacities = [Capacity(3 * GB, 3 * GB), Capacity(3 * GB, 3 * GB, **offered)]
    return Planner(SPEC, Survey(capacities, [speed] * 2, [0, 0], {(0, 1): CABLE}))


def test_long_steps_count_for_a_pipeline_and_never_for_a_tensor_split():
    plain, borrowing = pair_with(Speed(21e9, 100e9)), pair_with(Speed(21e9, 100e9, 4000e9))
    tensor, pipeline = (Plan(split, (0.5, 0.5)) for split in ("tensor", "pipeline"))
    assert plain.predict(tensor) == borrowing.predict(tensor)
    layers = WHOLE.read_per_token - SPEC.config.vocab * SPEC.config.dim * 18 / 32
    in_turn = layers / 4000e9 + 4 * SPEC.config.dim / CABLE.bandwidth
    assert borrowing.predict(pipeline).prefill_tps == pytest.approx(1 / in_turn, rel=0.01)
    assert [p.choose(None, None, None).split for p in (plain, borrowing)] == ["tensor", "pipeline"]


def test_a_pipeline_gives_more_layers_to_the_stage_that_has_long_steps():
    speeds = [Speed(21e9, 100e9), Speed(21e9, 100e9, 4000e9)]
    survey = Survey([Capacity(4 * GB, 4 * GB)] * 2, speeds, [0, 0], {(0, 1): CABLE})
    assert Planner(SPEC, survey).choose("pipeline", None, None).shares[1] > 0.7


def test_a_node_that_must_borrow_rules_out_a_tensor_split_that_nobody_asked_for():
    planner, halves = pair_with(Speed(21e9, 100e9), must_borrow=True), (0.5, 0.5)
    for shares, remembered in ((None, None), (halves, None), (None, Plan("tensor", halves))):
        assert planner.choose(None, shares, remembered).split == "pipeline"
    assert planner.choose("tensor", halves, None).split == "tensor"


def test_a_node_that_must_borrow_but_is_left_out_lets_the_others_share_layers():
    capacities = [Capacity(3 * GB, 3 * GB, must_borrow=node == 2) for node in range(3)]
    speeds = [Speed(21e9, 100e9), Speed(21e9, 100e9), Speed(2e9, 10e9)]
    links = {(0, 1): CABLE, (0, 2): WIFI, (1, 2): WIFI}
    plan = Planner(SPEC, Survey(capacities, speeds, [0] * 3, links)).choose(None, None, None)
    assert plan == Plan("tensor", (0.5, 0.5, 0.0))


@pytest.mark.slow
def test_the_largest_cluster_is_planned():
    speeds = [1 + node % 7 / 3 for node in range(64)]
    assert_fits(choose(speeds, [0.5] * 64), [0.5] * 64)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/box/job",
            {
                "box/job/memory.max": "max",
                "box/memory.max": "300000000",
                "box/memory.stat": "file 150000000\nanon 100000000",
                "box/job/cpu.max": "150000 100000",
            },
        ),
        (
            "4:memory:/box\n2:cpu,cpuacct:/box",
            {
                "memory/memory.limit_in_bytes": "300000000",
                "memory/memory.stat": "cache 150000000\ntotal_rss 100000000",
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["v2", "v1 in a container"],
)
def test_cgroup_limits_count(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.free_memory(), machine.usable_cores()) == (200_000_000, 1)


@pytest.mark.parametrize(
    ("computing", "stages", "expected"),
    [
        ((3, 9), 1, "pi"),
        ((3, 4), 1, "the network"),
        ((4, 3), 2, "root"),
        ((1, 2), 2, "the network"),
    ],
)
def test_the_bottleneck_is_named(computing, stages, expected):
    usage = {name: Usage(s, 10 - s) for name, s in zip(("root", "pi"), computing, strict=True)}
    assert bottleneck(usage, stages) == expected
