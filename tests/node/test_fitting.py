"""The contexts and steps that a plan gives a node, by the memory of each of its devices."""

from contextlib import suppress

import pytest
from msgspec.structs import asdict, replace

from dllama.cli import checkup
from dllama.cluster.messages import MAX_MESSAGE_BYTES
from dllama.engine.options import Options, checked
from dllama.engine.setup import model_spec, settled_alone
from dllama.errors import NoRoom, UsageError
from dllama.models.blocks.attention import Attention
from dllama.models.blocks.deep_stack_attention import DeepStackAttention
from dllama.models.blocks.mixture import Mixture
from dllama.models.rope import RopeConfig
from dllama.models.synthetic import random_checkpoint
from dllama.node import automatic, machine, room
from dllama.node.devices import GPU_RESERVE
from dllama.plan.borrowing import Needs, long_step_sizes
from dllama.plan.cut import cut_model
from dllama.plan.fitting import Plan, fit_context, least_wanted
from dllama.plan.footprint import footprint
from dllama.plan.options import format_size
from dllama.plan.survey import Capacity
from support.desktop import ALONE, GIB, MIXTURE, Desktop, find, shape, start


@pytest.fixture
def box(monkeypatch, tmp_path):
    monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path))
    return Desktop(monkeypatch)


def step_rows(spec, plan=ALONE, **flags):
    offers = [automatic.capacity(find(**flags), spec)] * len(plan.shares)
    fitted = fit_context(spec, plan, offers, "abcd"[: len(offers)], False)
    assert fitted.context == spec.context
    return fitted.step_rows


def test_a_card_with_the_whole_model_takes_the_largest_steps_that_it_has_room_for(box):
    spec = MIXTURE
    need, needs = footprint(spec, spec.whole).memory + GPU_RESERVE, Needs.of(spec, spec.whole)
    assert step_rows(spec) == step_rows(spec, accelerator=1) == 4096
    assert step_rows(shape("8b")) == 1024
    for spare, rows in ((3 * needs.buffers(1024), 1024), (needs.buffers(1024), 512)):
        assert step_rows(spec, max_gpu_memory=f"{(need + spare) >> 20}M") == rows
    assert step_rows(spec, max_gpu_memory="8G") == step_rows(spec, accelerator="1/2") == 512
    assert step_rows(spec, Plan("tensor", (0.5, 0.5))) == 512
    assert step_rows(spec, max_gpu_memory="400M") == 512  # too little: the CPU has the model
    box.has(free_bytes=256 << 20)  # no room at all, so RAM is the fast memory
    assert step_rows(spec) == 512
    box.has(free_bytes=24 * GIB)
    box.has(binding_bytes=128 << 20)  # 4,096 rows' outputs from 8 experts take 256 MiB
    assert step_rows(spec) == 1024
    box.has(kind="integrated")
    assert step_rows(spec, accelerator=1) == 512


def test_a_mixtures_steps_grow_with_the_threads_that_share_them(box):
    def rows(threads, spec=MIXTURE, split="tensor", nodes=1):
        return step_rows(spec, Plan(split, (1 / nodes,) * nodes), accelerator=0, nthreads=threads)

    assert [rows(threads) for threads in (4, 8, 12, 16, 64)] == [512, 1024, 1024, 2048, 2048]
    assert rows(2, nodes=4) == 1024
    assert rows(16, split="pipeline", nodes=2) == rows(16, shape("8b")) == 512
    box.free = footprint(MIXTURE, MIXTURE.whole).memory + (50 << 20)
    assert rows(16) == 512


def test_a_step_with_an_images_rows_fits_one_message():
    config = replace(MIXTURE.config, dim=4096)
    layers = tuple((DeepStackAttention(**asdict(a), depth=3), f) for a, f in config.layers)
    plain, seeing = (replace(MIXTURE, config=c) for c in (config, replace(config, layers=layers)))
    assert [long_step_sizes(spec, travels=True)[0] for spec in (plain, seeing)] == [4096, 1024]
    assert 1024 * 4 * (4096 + seeing.config.given_width) < MAX_MESSAGE_BYTES


def test_a_pipeline_of_nodes_that_each_hold_half(box):
    box.free, devices = 7 * GIB, find(max_gpu_memory="8G")
    offer, halves = automatic.capacity(devices, MIXTURE), Plan("pipeline", (0.5, 0.5))
    speed = automatic.node_speed(devices, MIXTURE)
    assert speed.long_prefill > 1000e9 and speed.prefill == pytest.approx(300e9)
    spec = fit_context(MIXTURE, halves, [offer] * 2, ["a", "b"], False)
    for shard in cut_model(spec, halves.split, halves.shares):
        settled = automatic.settle(devices, spec, shard)
        assert settled.options.cpu_moe and settled.long_rows
        assert footprint(spec, settled.shards(spec, shard)[0], shard).memory <= box.free
    assert not fit_context(spec, Plan("tensor", (0.5, 0.5)), [offer] * 2, "ab", False).long_rows


def test_a_latent_cache_that_two_devices_cannot_both_hold_stays_on_the_gpu(box):
    spec, contexts = shape("glm-4.7-flash", 32768), []
    for free in (10.5, 11, 11.5):
        box.free, devices = int(free * GIB), find(max_gpu_memory="8G")
        fitted = fit_context(spec, ALONE, [automatic.capacity(devices, spec)], ["here"], False)
        settled = automatic.settle(devices, fitted, fitted.whole)
        assert settled.options.cpu_moe and room.host_excess(settled, fitted, fitted.whole) <= 0
        contexts.append(fitted.context)
    assert contexts == sorted(contexts) and contexts[-1] == 32768


def test_a_refusal_blames_the_gpu_only_if_that_is_what_is_too_small(box):
    flags, least = {"cpu_moe": True, "max_gpu_memory": "1G"}, replace(MIXTURE, few_logits=True)
    (spare,) = room.gpu_spares(devices := find(**flags), least, least.whole)
    message = f"the GPU of here is {format_size(-spare)} short; use --accelerator auto"
    with pytest.raises(UsageError, match=message):
        fit_context(least, ALONE, [automatic.capacity(devices, least)], ["here"], True)
    box.free = 8 * GIB
    with pytest.raises(UsageError, match=r"this machine is .* GiB short; add a worker"):
        start(MIXTURE, cpu_moe=True, max_gpu_memory="8G")


@pytest.mark.parametrize("asked_for", [4096, 32768], ids=["as a worker is", "as a lone node is"])
def test_a_small_gpu_beside_experts_in_ram_gets_the_longest_context_that_it_holds(box, asked_for):
    spec, devices = shape("glm-4.7-flash", 32768), find(cpu_moe=True, max_gpu_memory="2G")
    offer = automatic.capacity(devices, replace(spec, context=asked_for))
    fitted = fit_context(spec, ALONE, [offer], ["here"], False)
    twice = replace(fitted, context=2 * fitted.context, few_logits=True)
    assert room.gpu_spares(devices, fitted, fitted.whole)[0] >= 0
    assert room.gpu_spares(devices, twice, twice.whole)[0] < 0 and twice.context <= 32768


@pytest.mark.parametrize("flags", [{"max_gpu_memory": "4G"}, {"cpu_moe": True}], ids=str)
def test_a_worker_can_hold_what_is_planned_from_its_offer(box, flags):
    spec, devices = shape("gpt-oss-20b", 8192), find(**flags)
    least, planned = least_wanted(spec, False), set()
    tight = footprint(least, least.whole).weights - (3 * GIB if "cpu_moe" not in flags else GIB)
    for box.free in range(tight, tight + GIB, 20 << 20):
        with suppress(UsageError):
            fitted = fit_context(spec, ALONE, [automatic.capacity(devices, least)], ["w"], False)
            needed = footprint(fitted, fitted.whole).memory
            assert needed <= automatic.capacity(devices, fitted).memory
            planned.add(box.free)
    assert tight not in planned and box.free in planned


def test_a_window_gets_pages_for_a_long_step_only_if_a_gpu_may_borrow(box):
    spec = shape("gpt-oss-20b", 8192)

    def window_pages(**flags):
        offer = automatic.capacity(find(cpu_moe=True, **flags), spec)
        return min(pool.size for pool in fit_context(spec, ALONE, [offer], ["here"], True).pools)

    assert window_pages() - window_pages(gpu_prompts="off") == (4096 - 512) // 64


@pytest.mark.parametrize("kind", ["discrete", "integrated"])
def test_the_cap_shortens_an_open_context_and_refuses_a_share(box, kind):
    box.has(kind=kind)
    spec, devices = shape("8b", 32768), find(accelerator="1/1", max_gpu_memory="6 GB")
    offer = automatic.capacity(devices, spec)
    assert fit_context(spec, ALONE, [offer], ["here"], False).context == 8192
    with pytest.raises(NoRoom, match=r"card would hold .* 6.00 GiB under --max-gpu-memory"):
        automatic.settle(devices, spec, spec.whole)


def test_an_open_context_gives_way_to_long_steps_only_if_they_are_demanded(box):
    spec, flags = replace(MIXTURE, context=32768), {"cpu_moe": True, "max_gpu_memory": "4608M"}
    fitted, _, settled = settled_alone(spec, find(**flags), fixed_context=False)
    assert fitted.context == 32768 and not settled.long_rows
    fitted, _, settled = settled_alone(spec, find(gpu_prompts=512, **flags), fixed_context=False)
    assert fitted.context == 16384 and settled.long_rows.start == 512
    with pytest.raises(UsageError, match=r"card lacks the .* a smaller --max-seq-len may free it"):
        settled_alone(spec, find(gpu_prompts=512, **flags), fixed_context=True)


def test_doctor_names_the_context_that_a_run_would_get(box, monkeypatch):
    model = random_checkpoint("mixture", replace(MIXTURE.config, context=32768), "q4_0")
    monkeypatch.setattr("dllama.library.open.preview", lambda *_: (None, model))
    flags = {"cpu_moe": True, "max_gpu_memory": "4608M", "gpu_prompts": 512}
    (finding,) = checkup._model("mixture", checked(flags, Options))
    assert finding.detail.endswith("at a context of 16384: it fits")


def test_a_demand_that_no_context_can_meet_does_not_blame_the_context(box):
    with pytest.raises(UsageError, match=r"card lacks the .* that long steps take$"):
        start(MIXTURE, accelerator="1/4", max_gpu_memory="5G", gpu_prompts=512)


def test_logits_and_spare_contexts_give_way_to_demanded_steps_before_the_context(box):
    devices = find(cpu_moe=True, gpu_prompts=512, max_gpu_memory="2700M")
    for fixed in (False, True):
        fitted, _, settled = settled_alone(shape("gpt-oss-20b", 32768), devices, fixed)
        assert (fitted.context, fitted.few_logits, settled.long_rows.start) == (32768, True, 512)
    devices = find(accelerator="1/4", gpu_prompts=4096, max_gpu_memory="3600M")
    fitted, _, settled = settled_alone(replace(shape("8b"), sequences=4), devices, True)
    assert fitted.sequences < 4 and settled.long_rows.start == 4096


def test_a_node_is_timed_though_it_could_not_meet_a_demand_with_the_whole_model(box):
    devices = find(accelerator="1/4", max_gpu_memory="5G", gpu_prompts=512)
    assert automatic.node_speed(devices, MIXTURE).decode == box.cpu_reads


def test_an_open_context_gives_way_where_the_real_cut_is_coarser_than_the_offer(box):
    """A GPU takes whole KV heads: an eighth of this cache at a time."""
    box.free, spec, devices = 5 * GIB, shape("8b", 32768), find(max_gpu_memory="4G")
    with pytest.raises(UsageError, match="with the GPUs full"):
        settled_alone(spec, devices, fixed_context=True)
    fitted, _, settled = settled_alone(spec, devices, fixed_context=False)
    assert fitted.context == 16384 and room.host_excess(settled, fitted, fitted.whole) <= 0


def windowed_mixture():
    """About Gemma 4 26B-A4B, whose windows take 700 MiB more for the longest steps."""
    rope = RopeConfig(dims=256)
    attention = Attention(heads=16, kv_heads=8, head_dim=256, rope=rope, window=1024)
    layer = attention, Mixture(hidden=704, experts=128, active=8, shared=2112)
    config = replace(MIXTURE.config, dim=2816, layers=(layer,) * 25)
    return model_spec(random_checkpoint("", config, "q4_0"), Options(max_seq_len=8192))


def test_windows_grow_only_for_steps_that_the_gpu_has_room_to_run(box):
    spec, sizes = windowed_mixture(), []
    for cap in (1900, 2650, 2900, 6500):
        devices = find(cpu_moe=True, max_gpu_memory=f"{cap}M")
        fitted = fit_context(spec, ALONE, [automatic.capacity(devices, spec)], ["here"], True)
        assert room.gpu_spares(devices, fitted, fitted.whole)[0] >= 0
        settled = automatic.settle(devices, fitted, fitted.whole)
        sizes.append((fitted.long_rows, settled.long_rows.stop))
    assert sizes == [(512, 0), (512, 513), (1024, 1025), (4096, 4097)]


@pytest.mark.parametrize(("split", "rank"), [("tensor", 0), ("pipeline", 0), ("pipeline", 1)])
def test_a_gpu_is_judged_by_what_its_nodes_shard_is_made_of(box, split, rank):
    """A tensor shard repeats the whole latent cache, and only the last stage has the head."""
    spec, plan = shape("glm-4.7-flash", 32768), Plan(split, (0.5, 0.5))
    devices = find(cpu_moe=True, max_gpu_memory="1200M")
    offers = [Capacity(99 * GIB, 99 * GIB)] * 2
    offers[rank] = automatic.capacity(devices, spec)
    fitted = fit_context(spec, plan, offers, "ab", False)
    twice = replace(fitted, context=2 * fitted.context, few_logits=True)
    shard = cut_model(spec, split, plan.shares)[rank]
    assert room.gpu_spares(devices, fitted, shard)[0] >= 0
    assert room.gpu_spares(devices, twice, shard)[0] < 0


def test_a_cap_on_the_whole_node_holds_beside_a_chosen_share(box, monkeypatch):
    monkeypatch.setattr(machine, "resident_memory", lambda: GIB)
    assert automatic.capacity(find(cpu_moe=True, max_memory="9G"), MIXTURE).memory == 8 * GIB
