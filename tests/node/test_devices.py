"""Which devices a node picks, what `--accelerator auto` gives them, and `dllama devices`."""

import dataclasses
import logging

import pytest
from msgspec.structs import replace

from dllama.backends.check import cases_for, find_fault
from dllama.backends.cpu.library import supported_kernels
from dllama.backends.cpu.program import CpuProgram
from dllama.backends.program import Gpu
from dllama.cli import main
from dllama.engine.options import Options
from dllama.engine.setup import model_spec, open_model
from dllama.errors import DllamaError, UsageError
from dllama.models.amendments import Amendment
from dllama.models.decoder import Decoder
from dllama.models.synthetic import SHAPES, random_checkpoint
from dllama.node import automatic, machine, probe
from dllama.node import devices as devices_module
from dllama.node.devices import Devices, Setting
from dllama.plan.fitting import Plan, fit_context
from dllama.plan.footprint import footprint
from dllama.plan.options import DeviceOptions
from support.shapes import big_mixture
from support.tiny_models import LATER_FOLDERS, ONE_OF_EACH, TinyModel, slow
from support.workers import dllama, dllama_json

GIB = 1 << 30


def spec_of(config, context=4096):
    return model_spec(random_checkpoint("shape", config, "q4_0"), Options(max_seq_len=context))


EIGHT_B = spec_of(SHAPES["8b"])  # 3.9 GiB of weights, and 0.5 GiB of KV cache


def gpu(kind="discrete", free=24 * GIB, index=0):
    return Gpu(index, f"{kind} {index}", kind, free, free, ("portable",))


class Machine:
    """Eight cores and some GPUs, whose steps take the time that a test gives them."""

    def __init__(self, patch):
        self.gpus, self.free, self.probed = [gpu()], 64 * GIB, []
        self.cpu_seconds, self.gpu_seconds, self.all_reduce_seconds = 10.0, 1.0, 0.5
        patch.setattr(devices_module, "list_gpus", lambda driver: self.gpus)
        patch.setattr(machine, "usable_cores", lambda: 8)
        patch.setattr(machine, "free_memory", lambda: self.free)
        patch.setattr(probe, "decode_seconds", self.probe)

    def seconds(self, share):
        slower = max(share * self.gpu_seconds, (1 - share) * self.cpu_seconds)
        return slower + self.all_reduce_seconds * (0 < share < 1)

    def probe(self, devices, small):
        self.probed.append(devices.options.fraction)
        return self.seconds(0.5 if devices.options.cpu_moe else devices.options.fraction)


@pytest.fixture
def box(monkeypatch, tmp_path):
    monkeypatch.setenv("DLLAMA_CACHE", str(tmp_path))
    return Machine(monkeypatch)


def find(**flags):
    return Devices.find(DeviceOptions.parse(**flags))


def settled(spec=EIGHT_B, **flags):
    return automatic.settle(find(**flags), spec, spec.whole)


def share(**flags):
    return settled(**flags).options.fraction


def test_the_best_kind_of_gpu_is_picked_and_then_the_largest(box):
    kinds = [("software", 64), ("integrated", 32), ("discrete", 4), ("discrete", 8)]
    box.gpus = [gpu(kind, size * GIB, index) for index, (kind, size) in enumerate(kinds)]
    assert [found.index for found in find().gpus] == [3]
    assert [found.index for found in find(gpu_index=[2, 1]).gpus] == [2, 1]


@pytest.mark.parametrize("flags", [{}, {"accelerator": "auto", "gpu_index": 0}], ids=str)
def test_auto_never_picks_a_software_device(box, flags):
    box.gpus = [gpu("software")]
    assert share(**flags) == 0
    assert not box.probed
    assert find(accelerator="1/2").gpus


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"accelerator": "1/2"}, "no usable Vulkan device"),
        ({"gpu_layers": 3}, "no usable Vulkan device"),
        ({"gpu_driver": "opencl"}, "no usable OpenCL device"),
    ],
)
def test_a_request_for_a_gpu_that_is_not_there_is_refused(box, flags, message):
    with pytest.raises(UsageError, match="there is no GPU 4"):
        find(gpu_index=4, **flags)
    box.gpus = []
    with pytest.raises(UsageError, match=message):
        find(**flags)
    assert share() == 0


@pytest.mark.parametrize("gpu_seconds", [0.1, 1, 3, 6, 9.9])
@pytest.mark.parametrize("all_reduce_seconds", [0.05, 1, 6])
def test_auto_is_within_a_twentieth_of_the_best_share(box, gpu_seconds, all_reduce_seconds):
    box.gpu_seconds, box.all_reduce_seconds = gpu_seconds, all_reduce_seconds
    best = min(box.seconds(sixteenths / 16) for sixteenths in range(17))
    assert box.seconds(share()) <= 1.05 * best
    assert len(box.probed) <= 3


def test_auto_leaves_out_a_gpu_that_is_slower_than_the_cpu(box):
    box.gpu_seconds = 11.0
    assert share() == 0


def test_a_probe_runs_once_for_a_model_driver_and_thread_count(box):
    assert share() == share() == 1
    once = len(box.probed)
    share(nthreads=2), share(gpu_driver="hip"), share(spec=spec_of(SHAPES["1b"]))
    assert len(box.probed) == 4 * once
    share(spec=replace(EIGHT_B, context=512))
    assert len(box.probed) == 4 * once


def test_auto_keeps_within_the_free_gpu_memory(box):
    box.gpus = [gpu(free=2 * GIB)]
    devices = settled()
    on_gpu = footprint(EIGHT_B, devices.shards(EIGHT_B, EIGHT_B.whole)[1]).memory
    assert 1.4 * GIB < on_gpu < 1.8 * GIB


@pytest.mark.parametrize("sizes", [[1], [2.5], [4], [12], [2, 6], [15, 2]], ids=str)
@pytest.mark.slow
def test_auto_shares_out_a_mixture_that_just_fits_and_overfills_nothing(box, sizes):
    spec, flags = big_mixture(), {"accelerator": "auto", "gpu_index": list(range(len(sizes)))}
    box.gpus = [
        dataclasses.replace(gpu(free=16 * GIB, index=index), free_bytes=int(size * GIB))
        for index, size in enumerate(sizes)
    ]
    whole, box.free = footprint(spec, spec.whole).memory, 16 * GIB
    box.free += whole - automatic.capacity(find(**flags), spec).memory
    assert box.free + (0.9 * sum(sizes) - len(sizes)) * GIB < whole  # so little is held back
    needs = [footprint(spec, s).memory for s in settled(spec, **flags).shards(spec, spec.whole)]
    rooms = [box.free, *(size * GIB for size in sizes)]
    assert all(need <= room for need, room in zip(needs, rooms, strict=True))

    box.free = whole - int(sum(sizes) * GIB)
    with pytest.raises(UsageError, match="with the GPUs full"):
        settled(spec, **flags)


def test_a_share_that_overfills_a_gpu_is_refused_by_name(box):
    box.gpus = [gpu(free=4 * GIB)]
    assert share(spec=big_mixture(), accelerator="1/32") == 1 / 32
    with pytest.raises(UsageError, match=r"discrete 0 would hold \S+ GiB, but has 4.00 GiB"):
        share(spec=big_mixture(), accelerator="1/3")


def test_a_sliver_of_gpu_is_not_worth_its_all_reduces(box):
    box.gpus, box.all_reduce_seconds = [gpu(free=GIB * 3 // 4)], 1.0
    assert share() == 0


def test_a_slow_gpu_takes_what_the_host_cannot_hold(box):
    box.gpu_seconds, box.free = 50.0, 3 * GIB
    assert 0.3 < share() < 0.4


def test_a_failing_gpu_leaves_auto_on_the_cpu_and_says_so(box, monkeypatch, caplog):
    def fail(devices, small):
        raise DllamaError("it fails its check")

    monkeypatch.setattr(probe, "decode_seconds", fail)
    with caplog.at_level(logging.WARNING):
        assert share() == 0
    assert "CPU alone: it fails its check" in caplog.text


def test_settling_keeps_the_driver_and_the_memory_limit(box):
    options = settled(gpu_driver="opencl", max_memory="40G").options
    assert (options.driver, options.max_memory, options.fraction) == ("opencl", 40 * GIB, 1)


def test_tuning_comes_before_a_probe(box):
    automatic.remember_threads(EIGHT_B, 6)
    automatic.remember_share(find(), EIGHT_B, Setting(6, 0.625))
    assert (settled().threads, share()) == (6, 0.625)
    assert not box.probed
    assert (settled(accelerator="0").threads, share(accelerator="1/4")) == (6, 0.25)
    assert (settled(nthreads=3).threads, share(nthreads=3)) == (3, 1)
    box.gpus = [gpu(free=2 * GIB)]
    assert share() < 0.5


def test_damaged_memories_are_ignored(box, tmp_path):
    automatic.remember_threads(EIGHT_B, 6), share()
    for path in tmp_path.rglob("*.json"):
        path.write_text('{"version": 1, "value": -3}')
    assert (settled().threads, share()) == (8, 1)


@pytest.mark.parametrize(
    ("driver", "kind", "host", "device", "context"),
    [
        ("vulkan", "discrete", 0.5, 24, 32768),
        ("vulkan", "discrete", 64, 6, 8192),
        ("vulkan", "integrated", 6.5, 24, 16384),
        ("hip", "discrete", 64, 4.5, 32768),  # the KV cache stays with the host
        ("hip", "discrete", 1.5, 24, 8192),
        ("hip", "discrete", 64, 3, None),
        ("kompute", "discrete", 3, 24, None),  # and here a copy of the weights
        ("kompute", "integrated", 7, 24, None),
    ],
)
def test_what_a_gpu_that_takes_the_whole_model_needs(box, driver, kind, host, device, context):
    box.gpus, box.free = [gpu(kind, int(device * GIB))], int(host * GIB)
    spec = replace(EIGHT_B, context=32768)
    room = automatic.capacity(find(accelerator="1/1", gpu_driver=driver), spec)
    try:
        fitted = fit_context(spec, Plan("tensor", (1.0,)), [room], ["here"], False).context
    except UsageError:
        fitted = None
    assert fitted == context


@pytest.mark.parametrize("share", ["0", "auto", "1/2", "1/1"])
def test_unified_memory_counts_once_and_a_flag_overrides_the_estimate(box, monkeypatch, share):
    """As on a Mac, whose GPU reports the machine's RAM as its own."""
    box.gpus, box.free = [gpu("integrated", 6 * GIB)], 3 * GIB
    monkeypatch.setattr(machine, "resident_memory", lambda: GIB)

    def room(**flags):
        return automatic.capacity(find(accelerator=share, **flags), EIGHT_B)

    def fitted(**flags):
        return fit_context(EIGHT_B, Plan("tensor", (1.0,)), [room(**flags)], ["here"], True)

    assert room().memory == 3 * GIB
    with pytest.raises(UsageError, match="--assume-memory overrides"):
        fitted()
    assert fitted(assume_memory="7G").context == EIGHT_B.context
    assert room(assume_memory="7G").memory == 6 * GIB
    assert room(assume_memory="7G", max_memory="5G").memory == 4 * GIB


@pytest.mark.parametrize("free", [64 * GIB, GIB // 4])
@pytest.mark.parametrize(
    "changes",
    [{}, {"dim": 16384, "heads": 128, "hidden": 53248}, {"experts": 64, "active_experts": 4}],
    ids=str,
)
def test_a_miniature_is_small_whatever_the_model(box, changes, free):
    box.free = free
    small = probe.miniature(find(), spec_of(replace(Decoder.of(SHAPES["8b"]), **changes).config()))
    budget = min(512 << 20, free // 4)  # for eight cores
    assert budget / 2 < footprint(small, small.whole).weights < 1.5 * budget


def test_a_miniature_has_experts_though_the_first_layers_have_none(box):
    dense = SHAPES["8b"]
    sparse = replace(Decoder.of(dense), experts=64, active_experts=4).config()
    adapted = Amendment("blk.3.attn_q.weight", rank=8), Amendment("blk.0.attn_k.weight", rank=8)
    spec = spec_of(replace(sparse, layers=dense.layers[:3] + sparse.layers[3:], amendments=adapted))
    spec.formats["blk.3.ffn_up_exps.weight"] = "q8_0"
    small = probe.miniature(find(), spec)
    assert all(layer[-1].is_sparse for layer in small.config.layers)
    assert small.formats["blk.0.ffn_up_exps.weight"] == "q8_0"
    assert {name.split(".")[2] for name in small.formats if "lora" in name} == {"attn_q"}


def test_a_miniature_of_layers_that_are_one_block_each_has_state_and_experts(monkeypatch):
    monkeypatch.setattr(probe, "_BYTES_PER_CORE", 1)
    options = Options(weights_float_type="f32")
    spec = model_spec(open_model(TinyModel("nemotron-h-moe").path, options), options)
    mixer, experts = probe.miniature(find(accelerator="0"), spec).config.blocks
    assert mixer.pool and experts.is_sparse


@pytest.mark.parametrize("model", ONE_OF_EACH + slow(LATER_FOLDERS), ids=str)
def test_a_miniature_of_every_family_runs(model, monkeypatch):
    monkeypatch.setattr(probe, "_SECONDS", 0)
    monkeypatch.setattr(probe, "_BYTES_PER_CORE", 2000)
    options = Options(weights_float_type="f32")
    spec = model_spec(open_model(model.path, options), options)
    speed = automatic.node_speed(find(accelerator="0", nthreads=1), spec)
    assert speed.decode > 0 and speed.prefill > 0


def test_a_node_whose_cap_leaves_no_room_can_still_be_timed(monkeypatch):
    monkeypatch.setattr(probe, "_SECONDS", 0)
    devices = find(accelerator="0", nthreads=1, max_memory="1M")
    assert automatic.node_speed(devices, spec_of(SHAPES["1b"])).decode > 0


def test_the_check_finds_a_backend_that_is_a_little_wrong():
    class Skewed(CpuProgram):
        def load(self, name, expert, first_row, raw):
            if "ffn_down" not in name or first_row:
                super().load(name, expert, first_row, raw)

    assert find_fault(lambda graph: CpuProgram(graph, 1), cases_for(EIGHT_B)) is None
    assert "logits are off" in find_fault(lambda graph: Skewed(graph, 1), cases_for(EIGHT_B))


@pytest.mark.parametrize(
    ("make_spec", "is_dropped"),
    [
        (big_mixture, lambda weight: weight.format == "q6_k" and "output" in weight.tensor),
        (big_mixture, lambda weight: "ffn_down_exps" in weight.tensor),
        (lambda: spec_of(SHAPES["rwkv7-1.5b"]), lambda weight: "time_mix_r_k" in weight.tensor),
        (lambda: spec_of(SHAPES["qwen3.5-35b-a3b"]), lambda weight: "ssm_beta" in weight.tensor),
    ],
    ids=["a rare format", "experts", "a scan", "a scan that magnifies rounding"],
)
def test_the_check_covers_the_formats_and_ops_of_the_model_at_hand(make_spec, is_dropped):
    class Faulty(CpuProgram):
        def __init__(self, graph):
            super().__init__(graph, 1)
            self.declared = graph.weights

        def load(self, name, *piece):
            if not is_dropped(self.declared[name]):
                super().load(name, *piece)

    assert find_fault(Faulty, cases_for(EIGHT_B)) is None
    assert find_fault(lambda graph: CpuProgram(graph, 1), cases_for(make_spec())) is None
    assert "logits are off" in find_fault(Faulty, cases_for(make_spec()))


def test_a_failed_check_is_named_and_exits_with_an_error(monkeypatch, capsys):
    monkeypatch.setattr("dllama.cli.devices.list_gpus", lambda driver: [])
    monkeypatch.setattr("dllama.backends.check.find_fault", lambda *_, **__: "off by 80%")
    with pytest.raises(DllamaError, match="cpu portable failed the check"):
        main.run(["devices", "--check"])
    assert "off by 80%" in capsys.readouterr().out


@pytest.fixture
def no_vulkan(monkeypatch):
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, "/nonexistent.json")


@pytest.mark.slow
def test_devices_checks_each_instruction_set(no_vulkan):
    result = dllama_json("devices", "--check", "--gpu-driver", "vulkan")
    assert result["gpus"] == []
    assert result["cpu"]["instruction_set"] in supported_kernels()
    assert result["checks"] == {f"cpu {name}": "ok" for name in supported_kernels()}


def test_a_machine_without_a_gpu_runs_on_its_cpu(no_vulkan):
    listed = dllama("devices", "--gpu-driver", "vulkan")
    assert listed.stdout.startswith("cpu ") and "No GPU was found" in listed.stderr
    ran = dllama_json("bench", "--model", TinyModel("llama").path, "-p", 0, "-n", 2, "-r", 1)
    assert [shard["device"][:3] for shard in ran["shards"]] == ["cpu"]
