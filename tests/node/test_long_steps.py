"""A GPU that borrows the CPU's weights for a prompt leaves the state that the usual steps leave."""

import dataclasses
import logging
from contextlib import nullcontext

import pytest
from msgspec.structs import astuple, replace

from dllama.errors import DllamaError, UsageError
from dllama.graph.shard import EMPTY, Span
from dllama.models.spec import ModelSpec
from dllama.models.synthetic import random_checkpoint
from dllama.node import automatic, probe, prompt_probe
from dllama.node.devices import Devices
from dllama.plan.borrowing import Needs, PromptRates
from dllama.plan.costs import Costs, total
from dllama.plan.options import DeviceOptions
from dllama.plan.placement import Placement
from support.engines import (
    last_logits,
    random_engine,
    random_prompt,
    record_steps,
    request_for,
    run_together,
    tiny_engine,
)
from support.graphs import worst_row_error
from support.shapes import SMALL
from support.tiny_models import LATER_FOLDERS, ONE_OF_EACH, SHARING_NAMES, TinyModel, slow
from support.variants_vulkan import assert_nothing_invalid, backend_module, require_vulkan
from support.workers import running_workers

MIXTURE = replace(SMALL, experts=4, active_experts=2)
CPU_MOE = {"accelerator": None, "cpu_moe": True}


@pytest.fixture(autouse=True)
def borrowed(monkeypatch):
    """The rows of each step that this process's GPU has borrowed for, as a discrete card would."""
    if not (gpu := require_vulkan()).can_borrow:
        pytest.skip(f"{gpu.name} cannot map the process's memory")
    program, tuning = backend_module("borrowing").BorrowingProgram, backend_module("tuning").Tuning
    rows, run, tuned = [], program.run_long, tuning.of
    monkeypatch.setattr(program, "run_long", lambda p, x, *f: rows.append(len(x)) or run(p, x, *f))
    monkeypatch.setattr(tuning, "of", lambda *a: dataclasses.replace(tuned(*a), uploads_loans=True))
    monkeypatch.setattr("dllama.backends.vulkan.check.cases_for", lambda spec: [])
    yield rows
    assert_nothing_invalid()


def compare(open_engine, length, **options):
    tokens = random_prompt(length)
    with open_engine() as engine:
        expected = last_logits(engine, tokens)
    with open_engine(**{"gpu_prompts": 16} | options) as engine:
        steps = record_steps(engine)
        assert worst_row_error(last_logits(engine, tokens), expected) < 1e-4
    return [len(step.positions) for step in steps]


def on(decoder):
    return lambda **options: random_engine(decoder.config(), max_seq_len=2048, **options)


@pytest.mark.parametrize(
    "placement", [CPU_MOE, {"accelerator": None, "gpu_layers": 1}, {"accelerator": "1/3"}], ids=str
)
def test_a_prompt_is_one_step_wherever_the_weights_live(borrowed, placement):
    assert compare(on(MIXTURE), 602, **placement) == [600, 2]
    assert borrowed == [600]


@pytest.fixture
def whole_layers_first(monkeypatch):
    """As `auto` places a mixture. The first engine has no GPU."""
    settle, wanted = automatic.settle, Placement(0.7, of_experts=True, by_layers=True)

    def placed(devices, spec, shard):
        if not devices.gpus:
            return settle(devices, spec, shard)
        devices = devices.placed(wanted)
        assert devices.shards(spec, shard)[1].whole_layers
        return devices.with_long_rows(Span(16, 2049), demanded=True)

    monkeypatch.setattr(automatic, "settle", placed)


def test_a_gpu_with_whole_layers_before_those_that_it_shares(borrowed, whole_layers_first):
    assert compare(on(replace(MIXTURE, layers=3)), 42, **CPU_MOE) == [40, 2]
    assert borrowed == [40]


@pytest.mark.parametrize("name", slow(["gpt-oss", "qwen3.5-moe", "glm5.3", "deepseek-v4"]))
def test_whole_layers_first_in_other_mixtures(borrowed, whole_layers_first, name):
    compare(lambda **given: tiny_engine(name, **given), 32, **CPU_MOE)
    assert borrowed == [30]


@pytest.mark.parametrize("name", slow(SHARING_NAMES))
def test_a_gpu_adds_its_shared_expert_to_the_borrowed_ones(borrowed, name):
    compare(lambda **given: tiny_engine(name, **given), 32, **CPU_MOE)
    assert borrowed == [30]


@pytest.mark.parametrize("model", slow(ONE_OF_EACH + LATER_FOLDERS), ids=str)
def test_every_family(borrowed, model):
    compare(lambda **given: tiny_engine(model.name, model.file, **given), 32, accelerator="1/2")
    assert borrowed == [30]


def test_a_gpu_that_reads_in_place_waits_for_the_cpus_turns(borrowed, monkeypatch):
    from support.shapes import RECURRENT

    tuning = backend_module("tuning").Tuning
    tuned, config = tuning.of, RECURRENT["rwkv4"]
    monkeypatch.setattr(
        tuning, "of", lambda *a: dataclasses.replace(tuned(*a), uploads_loans=False)
    )
    compare(lambda **options: random_engine(config, **options), 32, accelerator=None, gpu_layers=1)
    assert borrowed == [30]


@pytest.mark.slow
def test_windows_and_slots_outlast_the_cpus_usual_steps(borrowed):
    from support.shapes import RECURRENT

    dense = SMALL.config()
    windowed = replace(dense, layers=tuple((replace(a, window=70), f) for a, f in dense.layers))
    for config in (windowed, replace(RECURRENT["rwkv7"], context=2048)):
        opened = lambda **options: random_engine(config, max_seq_len=2048, **options)  # noqa: B023, E731
        compare(opened, 1102, accelerator=None, gpu_layers=1)
    assert borrowed == [1100, 1100]


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q80"])
def test_the_gpu_attends_with_a_cache_that_the_cpu_keeps(borrowed, monkeypatch, kv_type):
    """The second step starts inside a page. Heads of 40 are padded, and have two int8 scales."""
    config = replace(SMALL, dim=160).config()
    tokens, found = random_prompt(232), []
    monkeypatch.setattr("dllama.plan.borrowing._STEP_SIZES", (150,))
    for options in ({}, {"accelerator": None, "gpu_layers": 1, "gpu_prompts": 16}):
        with random_engine(config, max_seq_len=256, kv_type=kv_type, **options) as engine:
            found.append(last_logits(engine, tokens))
            kinds = {type(op).__name__ for op in engine.runner.node._parts[0].graph.ops}
    assert borrowed == [150, 80] and "BorrowedAttend" in kinds and "OnCpu" not in kinds
    assert worst_row_error(*found) < {"f32": 1e-4, "f16": 1e-3, "q80": 1e-2}[kv_type]


def test_a_mixture_comes_in_parts(borrowed, monkeypatch):
    monkeypatch.setattr(backend_module("weights"), "CHUNK_BYTES", 2 << 15)
    compare(on(replace(MIXTURE, experts=63)), 22, **CPU_MOE)
    assert borrowed == [20]


def test_short_prompts_and_replies_are_not_held_up(borrowed):
    prompts = random_prompt(601), random_prompt(9, seed=1)
    with on(MIXTURE)() as engine:
        expected = run_together(engine, [request_for(engine, p, 1) for p in prompts])
    with on(MIXTURE)(gpu_prompts=16, **CPU_MOE) as engine:
        steps = record_steps(engine)
        assert run_together(engine, [request_for(engine, p, 1) for p in prompts]) == expected
    assert [len(step.wanted) for step in steps] == [1, 0, 1]
    assert borrowed == [600 - (512 - 9)]


@pytest.mark.slow
def test_a_pipeline_of_a_gpu_worker_and_a_plain_one(borrowed):
    flags = "--cpu-moe", "--gpu-prompts", 16
    with running_workers(1, *flags) as (gpu,), running_workers(1, "--accelerator", 0) as (cpu,):
        cluster = {"workers": (gpu.address, cpu.address), "split": "pipeline", "gpu_prompts": None}
        assert compare(on(replace(MIXTURE, layers=3)), 602, **cluster) == [600, 2]
        with pytest.raises(DllamaError, match=r"--gpu-prompts 16 cannot be met.*--split pipeline"):
            on(MIXTURE)(**cluster | {"split": "tensor"})


@pytest.fixture
def broken_driver(monkeypatch):
    def refuse(*_):
        raise DllamaError("no pages are pinned")

    monkeypatch.setattr(backend_module("memory").Buffer, "adopt", refuse)


def test_a_failure_is_an_error_only_if_the_user_asked(borrowed, broken_driver, monkeypatch, caplog):
    with pytest.raises(DllamaError, match="--gpu-prompts cannot be met: no pages are pinned"):
        compare(on(MIXTURE), 602, **CPU_MOE)
    monkeypatch.setattr(Devices, "may_borrow", lambda devices, spec: bool(devices.gpus))
    monkeypatch.setattr(prompt_probe, "prompt_rates", lambda *_: PromptRates(1.0, 0.0, 1.0))
    monkeypatch.setattr(automatic.storage, "remember", lambda *_: True)
    with caplog.at_level(logging.WARNING):
        assert compare(on(MIXTURE), 602, gpu_prompts=None, **CPU_MOE) == [600, 2]
    assert "where their weights live: no pages are pinned" in caplog.text
    assert not borrowed


def test_a_pool_that_fails_to_grow_is_never_passed_over(borrowed, monkeypatch):
    """Growing frees a cache's buffer first, so a step that went on would read another's bytes."""
    buffer, pools = backend_module("memory").Buffer, backend_module("pools")
    enlarge, failures = pools.PoolMemory._enlarge_first_chunk, [DllamaError("no memory is left")]

    def refuse(self, size):
        self.free()
        raise failures.pop()

    def enlarge_badly(pool, store, *arguments):
        with monkeypatch.context() as patch:
            if store.chunks and failures:
                patch.setattr(buffer, "allocate", refuse)
            enlarge(pool, store, *arguments)

    monkeypatch.setattr(pools.PoolMemory, "_enlarge_first_chunk", enlarge_badly)
    monkeypatch.setattr(pools, "_FIRST_IDS", {"pages": 1})
    monkeypatch.setattr(pools, "_MOST_SPARE_IDS", 1)
    monkeypatch.setattr("dllama.plan.borrowing._STEP_SIZES", (64,))
    with on(MIXTURE)(gpu_prompts=16, **CPU_MOE) as engine:
        engine.runner.node._borrowing.demanded = False
        with pytest.raises(DllamaError, match="no memory is left"):
            last_logits(engine, random_prompt(130))
    assert borrowed == [64]


def test_a_software_device_never_borrows_by_itself():
    if require_vulkan().kind != "software":
        pytest.skip("this GPU is a real one")
    with on(MIXTURE)(**CPU_MOE) as engine:
        assert engine.runner.spec.long_rows == 0


def test_the_plan_counts_what_a_long_step_takes(borrowed):
    with on(MIXTURE)(gpu_prompts=16, **CPU_MOE) as engine:
        spec, program = engine.runner.spec, engine.runner.node._parts[0].program
        last_logits(engine, random_prompt(602))
        buffers = [*program._memory._scratch.values(), *program._loans._memory._buffers]
        taken = sum(b.size for b in [*buffers, program._weights.landing] if not b.on_host)
    assert taken <= Needs.of(spec, spec.whole).memory(600) <= 3 * taken
    with pytest.raises(UsageError, match=r"--gpu-prompts 16 cannot be met: .* lacks the"):
        on(MIXTURE)(gpu_prompts=16, max_gpu_memory="391M", **CPU_MOE)


@pytest.mark.parametrize(("of_experts", "percent"), [(False, "100"), (True, r"9\d")])
def test_the_probe_times_borrowing_and_finds_a_driver_that_garbles_it(
    borrowed, monkeypatch, of_experts, percent
):
    config = MIXTURE.config()
    spec = ModelSpec(config, random_checkpoint("", config, "f32").formats, 64, 320, kv_type="f32")
    devices = Devices.find(DeviceOptions.parse(nthreads=1, cpu_moe=True))
    monkeypatch.setattr(prompt_probe, "_RUNS", 1)
    rates = prompt_probe.prompt_rates(devices, small := probe.miniature(devices, spec), of_experts)
    assert rates.cpu > 0 and rates.upload > 0 and borrowed == [32, 32, 512, 512]
    monkeypatch.setattr("dllama.backends.cpu.weights.WeightStore.lend", _zeros)
    with pytest.raises(DllamaError, match=rf"with borrowed weights, .* is off by {percent}%"):
        prompt_probe.prompt_rates(devices, small, of_experts)


def test_the_probe_counts_only_what_is_lent_against_the_cpu_and_the_link(monkeypatch):
    config = MIXTURE.config()
    spec = ModelSpec(config, random_checkpoint("", config, "f32").formats, 64, 320)
    devices, true = Devices.find(DeviceOptions.parse(cpu_moe=True)), PromptRates(3e-9, 1e-9, 5e-8)
    shards = devices.shards(spec, replace(spec.whole, vocab=EMPTY))
    lent, own = (total(Costs(spec).blocks(shard)) for shard in shards)

    def timed(node, small, x, wanted):
        row = own.read * true.gpu + lent.read * (true.cpu if wanted else true.gpu)
        return len(x) * row + (not wanted) * lent.held * true.upload, x + 1

    monkeypatch.setattr(probe, "loaded", lambda *_: nullcontext())
    monkeypatch.setattr(prompt_probe, "_timed", timed)
    assert astuple(prompt_probe.prompt_rates(devices, spec, True)) == pytest.approx(astuple(true))


def _zeros(store, weight):
    from dllama.backends.cpu.memory import reserve

    return reserve(store._block[store._places[weight]].size)


def test_a_draft_model_keeps_no_room_for_long_steps():
    flags = {"accelerator": "1/2", "gpu_prompts": 16, "draft_model": str(TinyModel("llama").path)}
    with tiny_engine(**flags) as engine:
        assert (
            engine.runner.spec.long_rows and not engine._speculation._model._runner.spec.long_rows
        )
