"""What a node makes of a model that its GPU cannot hold, at the speeds of a usual desktop."""

import logging
import math
import re
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from dllama.cli import main
from dllama.engine import draft_node, sight
from dllama.engine.options import Options
from dllama.errors import DllamaError, UsageError
from dllama.graph.shard import EMPTY
from dllama.models.stack import build_shard
from dllama.node import automatic, prompt_probe
from dllama.node.devices import GPU_RESERVE, Setting
from dllama.node.node import Holding
from dllama.node.runner import ROOT
from dllama.plan.borrowing import PromptRates, break_even
from dllama.plan.costs import Costs, total
from dllama.plan.footprint import footprint, pipeline_chunk
from dllama.plan.placement import Judge, Placement, Rates
from support.desktop import GIB, MIXTURE, Desktop, find, shape, start


@pytest.fixture
def box(monkeypatch, tmp_path):
    monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path))
    return Desktop(monkeypatch)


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


def test_a_gpu_that_fails_only_when_it_borrows_everything_is_lent_no_experts(box, monkeypatch):
    """Experts alone may be too small a part of the result to show the fault."""

    def rates(devices, small, of_experts):
        if not of_experts:
            raise DllamaError("it garbles them")
        return box.rates

    monkeypatch.setattr(prompt_probe, "prompt_rates", rates)
    assert not start(MIXTURE, cpu_moe=True)[0].long_rows


def test_a_nodes_long_prompts_are_timed_for_its_own_placement(box):
    box.rates_for_all = {"gpu": 100 * box.rates.gpu}
    assert automatic.node_speed(find(cpu_moe=True), MIXTURE).long_prefill > 1000e9


def test_the_judge_gives_a_shared_expert_to_the_gpu_and_adds_up_whole_layers(box):
    spec, prompt = shape("qwen3.5-35b-a3b", 8192), PromptRates(cpu=3e-12, gpu=1e-12, upload=1.0)
    costs, rates = Costs(spec), Rates(1e-11, 1e-12, 0, 0, {True: prompt})
    for placement in (Placement(0.0, True), Placement(0.5, True, by_layers=True)):
        parts = find().placed(placement).shards(spec, spec.whole)
        on_cpu, on_gpu = (total(costs.blocks(part)).read for part in parts)
        expected = pytest.approx(4096 * (on_cpu * prompt.cpu + on_gpu * prompt.gpu), rel=0.005)
        assert Judge(costs, spec.whole, rates, True).prompt_seconds(placement) == expected


def test_a_card_that_cannot_hold_all_but_the_experts_is_not_probed_for_that(box):
    devices, _ = start(shape("glm-4.7-flash", 32768), max_gpu_memory="2500M")
    assert not devices.options.cpu_moe and box.prompt_probes == 1


def test_plan_shows_the_shared_expert_on_the_gpu(box, capsys):
    main.run(["plan", "--shape", "glm-4.7-flash", "--cpu-moe", "--max-seq-len", "4096"])
    gpu, cpu = capsys.readouterr().out.splitlines()[3:5]
    assert "0 expert slices, 1536 shared channels" in gpu and "shared" not in cpu


def test_a_gpu_that_is_little_quicker_shares_each_layers_experts(box):
    box.gpu_reads, box.cpu_reads = 30e9, 20e9
    devices, need = start(MIXTURE, max_gpu_memory="8G")
    on_cpu, on_gpu = devices.shards(MIXTURE, MIXTURE.whole)
    assert on_cpu.units[1].stop == on_gpu.units[1].start < MIXTURE.whole.units[1].stop
    assert not on_gpu.whole_layers and 7.4 * GIB < need <= 8 * GIB - GPU_RESERVE


def test_a_model_that_fits_borrows_nothing_and_is_not_probed_for_it(box):
    devices, _ = start(MIXTURE)
    assert (devices.options.fraction, len(devices.long_rows), box.prompt_probes) == (1, 0, 0)


def test_a_mixture_goes_through_a_pipeline_in_larger_chunks():
    assert [pipeline_chunk(spec, 2048, 2) for spec in (shape("8b"), MIXTURE)] == [176, 352]


def test_the_break_even_length_follows_the_measured_link(box, monkeypatch, tmp_path):
    """15 GiB at 25 GB/s take as long as the CPU does for some 250 rows."""
    quick = start(MIXTURE, cpu_moe=True)[0].long_rows
    assert 200 < quick.start < 350 and quick.stop == 4097
    assert start(MIXTURE, cpu_moe=True)[0].long_rows == quick and box.prompt_probes == 2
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


def test_a_tuned_share_does_not_keep_a_small_gpu_from_a_better_placement(box, caplog):
    untuned, _ = start(MIXTURE, max_gpu_memory="8G")
    automatic.remember_share(find(), MIXTURE, Setting(untuned.threads, 0.375))
    with caplog.at_level(logging.INFO):
        assert start(MIXTURE, max_gpu_memory="8G")[0] == untuned and "tune" not in caplog.text
        assert start(MIXTURE)[0].options.fraction == 0.375 and "`dllama tune`" in caplog.text


def test_a_cap_does_not_matter_without_a_gpu(box):
    assert not find(accelerator=0, max_gpu_memory="256M").gpus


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
