"""`dllama plan`, automatic plans, discovery and the example configs, with real workers."""

import importlib
import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.hosts import NoNamespaces, private_hosts
from dllama import storage
from dllama.cli import flags, main
from dllama.cluster import root
from dllama.cluster.keys import new_key
from dllama.engine.setup import cluster_options
from dllama.errors import UsageError
from dllama.library.write import write_gguf
from dllama.node import automatic
from dllama.node.node import Node
from dllama.plan.survey import Speed
from support.clusters import CPU_ONLY, HEAVY_MODEL, PROMPT, engine_on, lone_reply, nodes, reply
from support.tiny_models import FIXTURES, TinyModel
from support.workers import DLLAMA, Worker, dllama, dllama_json

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))
TINY = ("--model", TinyModel("llama").path, "--nthreads", 1, *CPU_ONLY)


@pytest.fixture(scope="module")
def workers():
    """Neither can hold the heavy model alone."""
    with (
        Worker(*CPU_ONLY, "--max-memory", "150M") as a,
        Worker(*CPU_ONLY, "--max-memory", "150M") as b,
    ):
        yield [a.address, b.address]


def test_plan_shows_each_node_and_sends_no_weights(workers, monkeypatch, capsys):
    monkeypatch.setattr(root.Root, "load", lambda *_: pytest.fail("weights were offered"))
    main.run([*map(str, ("plan", *TINY, "--workers", *workers, "--shares", "3,1,0"))])
    header, own, first, second, total = capsys.readouterr().out.splitlines()
    assert {"share", "memory", "tokens/s"} <= set(header.split())
    assert own.split()[:2] == ["root", "75%"]
    assert first.split()[:2] == [workers[0], "25%"]
    assert "150.0 MiB" in first
    assert "left out" in second
    assert re.search(r"split.*prefill [\d.]+, decode [\d.]+ tokens/s", total)


def test_plan_warns_of_a_vision_tower_that_is_damaged_but_not_of_none(
    monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(automatic, "node_speed", lambda *_: Speed(1e9, 1e9))
    folder = shutil.copytree(FIXTURES / "gemma3-vl" / "hf", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] += 1
    (folder / "config.json").write_text(json.dumps(config))
    main.run([*map(str, ("plan", *TINY))])
    assert "Images" not in caplog.text
    main.run([*map(str, ("plan", *TINY[2:], "--model", folder))])
    assert "Images would be refused" in caplog.text


def test_plan_tells_what_a_vision_tower_adds(monkeypatch, capsys):
    monkeypatch.setattr(automatic, "node_speed", lambda *_: Speed(1e9, 1e9))

    def planned(name, *more):
        main.run([*map(str, ("plan", *TINY[2:], "--model", FIXTURES / name / "hf", *more))])
        return capsys.readouterr().out

    towers = [
        json.loads(planned(name, "--json", "--weights-float-type", kind))["tower_bytes"]
        for name, kind in (("llama", "f32"), ("gemma3-vl", "q80"), ("gemma3-vl", "f32"))
    ]
    assert 0 == towers[0] < towers[1] < towers[2]
    assert re.search(r"Images add up to [\d.]+ .iB to the root's memory.\n", planned("gemma3-vl"))
    monkeypatch.setattr("dllama.cli.plan.tower_memory", lambda *_: 1 << 50)
    assert "short of that" in planned("gemma3-vl")


def test_plan_tells_the_shards_that_a_run_loads(workers, capsys):
    common = [*map(str, (*TINY, "--workers", *workers, "--shares", "1,0,1", "--json"))]
    found = []
    for command in (["plan"], ["bench", "-p", "4", "-n", "0", "-r", "1"]):
        main.run([*command, *common, "--split", "pipeline"])
        shards = json.loads(capsys.readouterr().out)["shards"]
        found.append([shard | {"device": shard["device"][:3]} for shard in shards])
    assert found[0] == found[1] and [shard["node"] for shard in found[0]] == ["root", workers[1]]


@pytest.mark.parametrize("split", ["tensor", pytest.param("pipeline", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_planned_memory_is_what_nodes_hold(tmp_path, split):
    write_gguf(HEAVY_MODEL, tmp_path / "heavy.gguf")
    with Worker(*CPU_ONLY, "--cache-size", 0) as worker:
        common = ["--model", tmp_path / "heavy.gguf", "--nthreads", 1, *CPU_ONLY, "--split", split]
        common += ["--workers", worker.address, "--max-seq-len", 256]
        planned = dllama_json("plan", *common)["nodes"]
        run = dllama_json("bench", *common, "-p", 255, "-n", 0, "-r", 1)
    for node, shard in zip(planned, run["shards"], strict=True):
        assert node["weight_bytes"] == pytest.approx(shard["weight_bytes"], rel=0.01)
        resident = run["nodes"][node["node"]]["resident_bytes"]
        assert node["memory_bytes"] == pytest.approx(resident, rel=0.1)


def test_auto_spreads_a_model_that_no_node_holds_and_remembers_how(workers):
    flags = {"split": "auto", "max_memory": "1k", "max_seq_len": 64}
    with engine_on(workers, HEAVY_MODEL, **flags) as engine:
        assert nodes(engine) == set(workers)
        assert list(reply(engine, PROMPT[:8])) == lone_reply(model_is_heavy=True)
    remembered = list(storage.cache_folder("plans").iterdir())
    with engine_on(workers[::-1], HEAVY_MODEL, **flags):
        assert list(storage.cache_folder("plans").iterdir()) == remembered


def test_the_probe_computes_all_the_rows_that_it_counts(monkeypatch):
    steps, run = [], Node.run
    monkeypatch.setattr(Node, "run", lambda node, *a: (steps.append(a[0]), run(node, *a))[1])
    main.run([*map(str, ("plan", *TINY))])
    assert {(len(step.positions), len(step.wanted)) for step in steps} == {(1, 1), (32, 32)}


def test_a_model_that_cannot_fit_is_refused_before_any_upload(workers, monkeypatch):
    monkeypatch.setattr(root.Root, "load", lambda *_: pytest.fail("weights were offered"))
    with pytest.raises(UsageError, match=f"does not fit.*{workers[0]} is [\\d.]+ MiB short"):
        engine_on(workers[:1], HEAVY_MODEL, shares="0,1")


def test_a_run_ends_with_each_nodes_time_and_traffic(workers):
    prompt = "--prompt", "a", "--max-tokens", 4, "--ignore-eos"  # one token sends under 1 KiB
    done = dllama("inference", *TINY, *prompt, "--workers", workers[0], "--split", "tensor")
    for node in ("root", workers[0]):
        figures = r" +computing [\d.]+ s +waiting [\d.]+ s +sent [1-9].*iB +received [1-9].*iB"
        assert re.search(node + figures, done.stderr)
    assert re.search(f"bottleneck: (root|{workers[0]}|the network)", done.stderr)


@pytest.mark.slow
def test_workers_that_announce_themselves_are_found():
    """Multicast stays inside namespaces that lead nowhere."""
    with ExitStack() as stack:
        try:
            own, *others = stack.enter_context(private_hosts(4))
        except NoNamespaces as error:
            pytest.skip(f"network namespaces are not available: {error}")

        def start(host, *flags):
            worker = Worker(*CPU_ONLY, "--insecure", *flags, program=[*host.prefix, *DLLAMA])
            return f"{host.ip}:{stack.enter_context(worker).port}"

        def plan():
            command = [*own.prefix, *DLLAMA, "plan", *TINY, "--workers", "auto", "--json"]
            return subprocess.run([*map(str, command)], capture_output=True, text=True)

        start(others[0], "--host", "0.0.0.0")
        assert "no worker announces itself" in plan().stderr
        announced = [
            start(others[1], "--announce", "--host", "0.0.0.0"),
            start(others[2], "--announce", "--host", others[2].ip),
        ]
        assert [node["node"] for node in json.loads(plan().stdout)["nodes"]] == ["root", *announced]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_each_command_in_an_example_config_is_understood(config, tmp_path, monkeypatch):
    """Nothing is run: the examples name other machines."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(config.parent, "configs", ignore=shutil.ignore_patterns("*.key"))
    Path("configs/cluster.key").write_text(new_key())
    commands = re.findall(r"^# +dllama (.*--config.*)", config.read_text(), re.MULTILINE)
    assert commands
    for words in (shlex.split(command, comments=True) for command in commands):
        taken = []
        monkeypatch.setattr(importlib.import_module(f"dllama.cli.{words[0]}"), "run", taken.append)
        main.run(words)
        options = flags.run_options(taken[0])
        assert options.devices
        assert bool(cluster_options(options).key) == ("key-file" in config.read_text())
        assert words[0] == "worker" or taken[0].model.startswith("HuggingFaceTB/")
