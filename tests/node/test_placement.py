"""What a node makes of a model that its GPU cannot hold, at the speeds of a usual desktop."""

import dataclasses
import logging
import math
import re
from contextlib import suppress
from types import SimpleNamespace

import pytest
from msgspec.structs import asdict, replace

from dllama.backends.program import Gpu
from dllama.cli import main
from dllama.cluster.messages import MAX_MESSAGE_BYTES
from dllama.engine import draft_node, sight
from dllama.engine.options import Options
from dllama.engine.setup import model_spec
from dllama.errors import DllamaError, UsageError
from dllama.graph.shard import EMPTY
from dllama.models.blocks.deep_stack_attention import DeepStackAttention
from dllama.models.stack import build_shard
from dllama.models.synthetic import SHAPES, random_checkpoint
from dllama.node import automatic, machine, probe, prompt_probe, room
from dllama.node import devices as devices_module
from dllama.node.devices import GPU_RESERVE, Devices, Setting
from dllama.node.node import Holding
from dllama.node.runner import ROOT
from dllama.plan.borrowing import Needs, PromptRates, break_even, long_step_sizes
from dllama.plan.choose import Plan, fit_context, least_wanted
from dllama.plan.costs import Costs, total
from dllama.plan.cut import cut_model
from dllama.plan.footprint import footprint, pipeline_chunk
from dllama.plan.options import DeviceOptions, format_size
from dllama.plan.placement import Placement
from dllama.plan.survey import Speed
from support.shapes import big_mixture

GIB = 1 << 30
ALONE = Plan("tensor", (1.0,))
MIXTURE = big_mixture()  # 17 GiB


def shape(name, context=4096):
    return model_spec(random_checkpoint("", SHAPES[name], "q4_0"), Options(max_seq_len=context))


class Desktop:
    def __init__(self, patch):
        self.gpu = Gpu(0, "card", "discrete", 24 * GIB, 24 * GIB, ("dot", "portable"), True, GIB)
        self.free, self.cpu_reads, self.gpu_reads = 64 * GIB, 50e9, 400e9
        self.rates = PromptRates(cpu=1 / 300e9, gpu=1 / 8000e9, upload=1 / 25e9)
        self.rates_for_all = {}  # how they differ when the GPU holds nothing itself
        self.prompt_probes, self.turn = 0, 50e-6
        patch.setattr(devices_module, "list_gpus", lambda driver: [self.gpu])
        patch.setattr(machine, "free_memory", lambda: self.free)
        patch.setattr(probe, "decode_seconds", self._decode)
        patch.setattr(probe, "measure_speed", lambda *_: Speed(self.cpu_reads, 300e9))
        patch.setattr(prompt_probe, "prompt_rates", self._prompt)

    def has(self, **changes):
        self.gpu = dataclasses.replace(self.gpu, **changes)

    def _decode(self, devices, small):
        share, read = devices.options.fraction, footprint(small, small.whole).read_per_token
        waits = self.turn * len(small.config.sublayers)
        if devices.options.cpu_moe:
            on_cpu = footprint(small, devices.shards(small, small.whole)[0]).read_per_token
            return on_cpu / self.cpu_reads + (read - on_cpu) / self.gpu_reads + waits
        waits *= 0 < share < 1
        return read * max(share / self.gpu_reads, (1 - share) / self.cpu_reads) + waits

    def _prompt(self, devices, small, of_experts):
        self.prompt_probes += 1
        if not self.rates:
            raise DllamaError("it garbles them")
        return self.rates if of_experts else replace(self.rates, **self.rates_for_all)


@pytest.fixture
def box(monkeypatch, tmp_path):
    monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path))
    return Desktop(monkeypatch)


def find(**flags):
    return Devices.find(DeviceOptions.parse(**flags))


def start(spec, **flags):
    """As a lone machine does: the devices, and the GPU's whole need."""
    devices = find(**flags)
    spec = fit_context(spec, ALONE, [automatic.capacity(devices, spec)], ["here"], False)
    devices = automatic.settle(devices, spec, spec.whole)
    long_steps = Needs.of(spec, spec.whole).memory(max(devices.long_rows.stop - 1, 0))
    return devices, footprint(spec, devices.shards(spec, spec.whole)[1]).memory + long_steps


def test_auto_fills_a_capped_gpu_with_all_but_experts_and_then_with_experts(box, caplog):
    with caplog.at_level(logging.INFO):
        devices, need = start(MIXTURE, max_gpu_memory="8G")
    on_cpu, on_gpu = devices.shards(MIXTURE, MIXTURE.whole)
    assert on_gpu.units[0] == MIXTURE.whole.units[0] and on_gpu.vocab == MIXTURE.whole.vocab
    assert on_cpu.layers == on_gpu.shared_layers and on_cpu.units[1] == MIXTURE.whole.units[1]
    assert on_gpu.whole_layers > 10 and 7.2 * GIB < need <= 8 * GIB - GPU_RESERVE
    assert f"the experts of {on_gpu.whole_layers} of 48 layers, and all" in caplog.text
    assert f"prompts of {devices.long_rows.start} tokens or more" in caplog.text


def test_plan_shows_what_auto_would_give_each_device(box, capsys):
    box.cpu_reads, box.gpu_reads = 200e9, 4000e9  # so that the turns are what costs
    main.run(["plan", "--shape", "gpt-oss-20b", "--max-gpu-memory", "8G", "--max-seq-len", "4096"])
    gpu, cpu, prompts = capsys.readouterr().out.splitlines()[3:6]
    last = int(re.fullmatch(r"root +vulkan:0 \(card\) .* GiB +all of layers 0-(\d+); .*", gpu)[1])
    assert re.fullmatch(rf"root +cpu .* GiB +layers {last + 1}-23, .*", cpu)
    assert re.search(r"GPU of root runs prompts of \d+ tokens", prompts)


def test_a_quick_card_takes_whole_layers_though_the_probe_shows_no_turns(box):
    box.cpu_reads, box.gpu_reads, box.turn = 100e9, 500e9, 0
    devices, _ = start(MIXTURE, max_gpu_memory="8G")
    assert devices.shards(MIXTURE, MIXTURE.whole)[1].whole_layers > 10


def test_a_hybrid_is_judged_by_long_steps_that_leave_its_state_on_the_gpu(box):
    """An H200's rates. With nothing of its own, it waits for the CPU's scans."""
    box.cpu_reads, box.gpu_reads, box.turn = 83e9, 713e9, 35e-6
    box.rates = PromptRates(cpu=1.8e-12, gpu=2.8e-14, upload=2.6e-11)
    box.rates_for_all = {"cpu": 1.1e-12, "gpu": 2.6e-13, "upload": 3.8e-11}
    spec = shape("qwen3.5-35b-a3b", 2112)
    devices, _ = start(spec, max_gpu_memory="8G")
    assert devices.options.by_layers and devices.long_rows.stop == 2049
    for placed in (devices, start(spec, cpu_moe=True)[0]):
        least = break_even(box.rates, Costs(spec), *placed.shards(spec, spec.whole))
        assert placed.long_rows.start == math.ceil(least) and box.prompt_probes == 2


def test_a_gpu_that_is_little_quicker_shares_each_layers_experts(box):
    box.gpu_reads, box.cpu_reads = 30e9, 20e9
    devices, need = start(MIXTURE, max_gpu_memory="8G")
    on_cpu, on_gpu = devices.shards(MIXTURE, MIXTURE.whole)
    assert on_cpu.units[1].stop == on_gpu.units[1].start < MIXTURE.whole.units[1].stop
    assert not on_gpu.whole_layers and 7.4 * GIB < need <= 8 * GIB - GPU_RESERVE


def test_a_model_that_fits_borrows_nothing_and_is_not_probed_for_it(box):
    devices, _ = start(MIXTURE)
    assert (devices.options.fraction, len(devices.long_rows), box.prompt_probes) == (1, 0, 0)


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


def test_a_mixture_goes_through_a_pipeline_in_larger_chunks():
    assert [pipeline_chunk(spec, 2048, 2) for spec in (shape("8b"), MIXTURE)] == [176, 352]


def test_the_break_even_length_follows_the_measured_link(box, monkeypatch, tmp_path):
    """15 GiB at 25 GB/s take as long as the CPU does for some 250 rows."""
    quick = start(MIXTURE, cpu_moe=True)[0].long_rows
    assert 200 < quick.start < 350 and quick.stop == 4097
    assert start(MIXTURE, cpu_moe=True)[0].long_rows == quick and box.prompt_probes == 1
    for slower, least in ((4, pytest.approx(4 * quick.start, abs=4)), (100, 0)):
        monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path / str(slower)))
        box.rates = replace(box.rates, upload=slower / 25e9)
        assert start(MIXTURE, cpu_moe=True)[0].long_rows.start == least


def test_the_break_even_length_counts_the_layers_that_the_gpu_has_whole(box):
    """They take the same time either way, so they only thin the gain."""
    costs, devices = Costs(MIXTURE), find().placed(Placement(0.75, True, by_layers=True))
    on_cpu, on_gpu = devices.shards(MIXTURE, MIXTURE.whole)
    lent, own, whole = (total(costs.blocks(s)) for s in (on_cpu, on_gpu, MIXTURE.whole))
    assert on_gpu.whole_layers == 36 and total([lent, own]) == pytest.approx(whole, rel=0.02)
    rates = box.rates
    saved = (rates.cpu * lent.read + rates.gpu * 0.75 * whole.read) / 1.25 - rates.gpu * whole.read
    expected = pytest.approx(rates.upload * lent.held / saved, rel=0.01)
    assert break_even(rates, costs, on_cpu, on_gpu) == expected


def test_steps_shrink_with_the_room_until_there_are_none(box):
    sizes = []
    for cap in (4, 2.9, 2):
        devices, need = start(MIXTURE, cpu_moe=True, max_gpu_memory=f"{cap}G")
        assert need <= cap * GIB - GPU_RESERVE
        sizes.append(devices.long_rows.stop)
    assert sizes[0] == 4097 > sizes[1] > sizes[2] == 0
    box.has(binding_bytes=128 << 20)  # 4,096 rows' outputs from 8 experts take 256 MiB
    assert start(MIXTURE, cpu_moe=True)[0].long_rows.stop == 1025


def test_a_dense_model_gives_up_some_of_its_share_for_quick_prompts(box):
    spec = shape("8b")
    borrowing, need = start(spec, max_gpu_memory="3G")
    plain, _ = start(spec, max_gpu_memory="3G", gpu_prompts="off")
    assert borrowing.long_rows and not plain.long_rows and need <= 3 * GIB - GPU_RESERVE
    assert 0 < borrowing.options.fraction < plain.options.fraction


def test_a_gpu_that_decodes_slowly_still_takes_the_prompts(box):
    box.has(kind="integrated")
    box.gpu_reads = 5e9
    devices, _ = start(shape("1b"))
    assert devices.options.fraction == 0 and devices.long_rows


def test_a_gpu_that_fails_at_borrowing_still_holds_its_part(box, caplog):
    box.rates = None
    devices, _ = start(MIXTURE, max_gpu_memory="8G")
    assert devices.options.expert_share > 0.3 and not devices.long_rows
    assert "where their weights live: it garbles them" in caplog.text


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


def test_only_a_node_that_is_told_to_borrow_insists_on_it(box):
    offers = [automatic.capacity(find(cpu_moe=True, gpu_prompts=n), MIXTURE) for n in (32, "auto")]
    assert [offer.must_borrow for offer in offers] == [True, False]


def test_timing_a_node_says_nothing_of_a_placement_that_it_may_never_get(box, caplog):
    flags = {"cpu_moe": True, "max_gpu_memory": "2G"}
    with caplog.at_level(logging.INFO):
        automatic.node_speed(find(**flags), MIXTURE)
        assert not caplog.text
        start(MIXTURE, **flags)
    assert caplog.text.count("Prompts run where their weights live") == 1


def test_a_latent_cache_that_two_devices_cannot_both_hold_stays_on_the_gpu(box):
    spec, contexts = shape("glm-4.7-flash", 32768), []
    for free in (10.5, 11, 11.5):
        box.free, devices = int(free * GIB), find(max_gpu_memory="8G")
        fitted = fit_context(spec, ALONE, [automatic.capacity(devices, spec)], ["here"], False)
        settled = automatic.settle(devices, fitted, fitted.whole)
        assert settled.options.cpu_moe and room.host_excess(settled, fitted, fitted.whole) <= 0
        contexts.append(fitted.context)
    assert contexts == sorted(contexts) and contexts[-1] == 32768


def test_a_tuned_share_does_not_keep_a_small_gpu_from_a_better_placement(box, caplog):
    untuned, _ = start(MIXTURE, max_gpu_memory="8G")
    automatic.remember_share(find(), MIXTURE, Setting(untuned.threads, 0.375))
    with caplog.at_level(logging.INFO):
        assert start(MIXTURE, max_gpu_memory="8G")[0] == untuned and "tune" not in caplog.text
        assert start(MIXTURE)[0].options.fraction == 0.375 and "`dllama tune`" in caplog.text


def test_a_refusal_blames_the_gpu_only_if_that_is_what_is_too_small(box):
    flags, least = {"cpu_moe": True, "max_gpu_memory": "1G"}, replace(MIXTURE, few_logits=True)
    (spare,) = room.gpu_spares(devices := find(**flags), least, least.whole)
    message = f"the GPU of here is {format_size(-spare)} short; use --accelerator auto"
    with pytest.raises(UsageError, match=message):
        fit_context(least, ALONE, [automatic.capacity(devices, least)], ["here"], True)
    box.free = 8 * GIB
    with pytest.raises(UsageError, match=r"here is .* GiB short; add a worker"):
        start(MIXTURE, cpu_moe=True, max_gpu_memory="8G")


def test_a_cap_does_not_matter_without_a_gpu(box):
    assert not find(accelerator=0, max_gpu_memory="256M").gpus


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
    with pytest.raises(UsageError, match=r"card would hold .* 6.00 GiB under --max-gpu-memory"):
        automatic.settle(devices, spec, spec.whole)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpu_tier": "matrix"}, "card cannot run --gpu-tier matrix; it has dot, portable"),
        ({"gpu_tier": "dot", "gpu_driver": "hip"}, "--gpu-tier dot needs --gpu-driver vulkan"),
        ({"max_gpu_memory": "lots"}, "--max-gpu-memory lots is not a size"),
        ({"max_gpu_memory": "8"}, "--max-gpu-memory must be over the driver's 384.0 MiB"),
        ({"gpu_prompts": "1"}, "--gpu-prompts 1 must be auto, off, or from 2 to 4096"),
        ({"gpu_prompts": 64, "accelerator": 0}, "it needs one GPU, and none would be used"),
        ({"gpu_prompts": 64}, "the driver of card cannot map the weights in RAM"),
    ],
)
def test_what_cannot_be_met_is_refused_by_name(box, flags, message):
    box.has(can_borrow=False)
    with pytest.raises(UsageError, match=message):
        find(**flags)


def test_a_quick_cpu_still_leaves_the_gpu_the_cache_that_it_would_have_to_read(box):
    """By the weights alone, the GPU's turns would cost more than they save."""
    box.cpu_reads, box.rates = 150e9, None
    box.has(free_bytes=3 * GIB)
    chosen = {}
    for context in (64, 4096):
        spec = replace(MIXTURE, context=context)
        chosen[context] = automatic.settle(find(), spec, spec.whole).options.cpu_moe
    assert chosen == {64: False, 4096: True}


def holder(devices, spec):
    """A runner that holds what those devices would."""
    part = devices.shards(spec, spec.whole)[1]
    held = Holding("vulkan:0 (card)", part, footprint(spec, part).weights, devices.long_rows)
    return SimpleNamespace(spec=spec, holdings={ROOT: [held]})


def test_a_draft_layer_leaves_long_steps_their_room(box):
    devices, need = start(MIXTURE, max_gpu_memory="8G")
    left = draft_node._devices_left(holder(devices, MIXTURE), Options(max_gpu_memory="8G"))
    assert devices.long_rows and left.gpus[0].free_bytes <= 8 * GIB - need


def test_long_steps_leave_room_for_a_draft_layer_that_must_be_on_the_gpu(box, monkeypatch):
    plain, need = start(MIXTURE, cpu_moe=True)
    flags = {"cpu_moe": True, "max_gpu_memory": need + GPU_RESERVE}
    assert start(MIXTURE, **flags)[0].long_rows == plain.long_rows
    config = replace(MIXTURE.config, layers=MIXTURE.config.layers[:1])
    monkeypatch.setattr(type(MIXTURE), "draft", replace(MIXTURE, config=config))
    assert 0 < start(MIXTURE, **flags)[0].long_rows.stop < plain.long_rows.stop


def test_a_tower_leaves_long_steps_their_room(box, monkeypatch):
    monkeypatch.setattr(sight, "list_gpus", lambda driver: [box.gpu])
    devices, need = start(MIXTURE, cpu_moe=True)
    graph = build_shard(MIXTURE, replace(MIXTURE.whole, layers=EMPTY, vocab=EMPTY)).graph
    tower, runner = SimpleNamespace(build=lambda: (graph, None), dim=1), holder(devices, MIXTURE)

    def chosen(spare):
        options = Options(max_gpu_memory=need + GPU_RESERVE + spare)
        own = {"_runner": lambda: runner, "_options": options, "_avoids_gpu": False}
        return sight.Sight._roomy_gpu(SimpleNamespace(tower=tower, **own))

    assert (chosen(GIB), chosen(0)) == (0, None)
