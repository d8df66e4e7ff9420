"""However a model is cut, in f32 it computes what transformers computes with the whole."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

import dllama
from dllama.engine.engine import Engine
from dllama.engine.llm import LLM
from dllama.engine.options import Options
from dllama.graph.weight_formats import FORMATS
from dllama.models.blocks.delta_net import DeltaNet
from dllama.models.blocks.mamba import Mamba
from dllama.models.decoder import Decoder
from dllama.models.rope import RopeConfig
from dllama.models.samples import DENSE, sample_of
from dllama.models.synthetic import random_checkpoint
from support.clusters import SMALL
from support.graphs import worst_row_error
from support.shapes import SHAPES
from support.tiny_models import (
    LATER_FOLDERS,
    LATER_GGUFS,
    ONE_OF_EACH,
    SHARING_NAMES,
    TINY_MODELS,
    TinyModel,
    edited_folder,
    slow,
)
from support.variants_vulkan import assert_nothing_invalid, require_vulkan
from support.workers import running_workers

LLAMA, MIXTURE = TinyModel("llama"), TinyModel("qwen3-moe")
SPLITS = ("tensor", "pipeline")
MAIN_KINDS = [LLAMA, MIXTURE, TinyModel("gemma3")]

pytestmark = pytest.mark.usefixtures("no_first_use_check")


@pytest.fixture(scope="module")
def cpu_workers():
    with running_workers(5, "--accelerator", 0) as workers:
        yield [worker.address for worker in workers]


@pytest.fixture
def vulkan():
    require_vulkan()
    yield
    assert_nothing_invalid()


def load(model, **options):
    return dllama.load(model.path, **{"nthreads": 1, "accelerator": 0} | model.options | options)


def greedy(llm, ids, count=6):
    return [p.id for p in llm.generate(ids, max_tokens=count, temperature=0, ignore_eos=True)]


def check(model, shards, **options):
    """Scores a prompt, and then decodes: those are different kernels and different messages."""
    with load(model, **options) as llm:
        held = llm._engine.runner.holdings.values()
        assert shards is None or sum(map(len, held)) == shards
        assert model.error(llm.logits(model.ids)) < 1e-4
        prompt = model.ids[:-6]
        tokens = greedy(llm, prompt)
        assert tokens == llm.logits(prompt + tokens[:-1])[-6:].argmax(1).tolist()


@pytest.mark.parametrize("model", TINY_MODELS + LATER_FOLDERS + slow(LATER_GGUFS), ids=str)
def test_every_family_on_the_cpu(model):
    check(model, 1, nthreads=2)


@pytest.mark.parametrize("model", slow(ONE_OF_EACH + LATER_FOLDERS), ids=str)
def test_every_family_on_a_gpu(vulkan, model):
    check(model, 1, accelerator="1")


@pytest.mark.parametrize(
    "model", MAIN_KINDS + slow(m for m in ONE_OF_EACH if m not in MAIN_KINDS), ids=str
)
def test_earlier_families_with_a_half_on_a_gpu(vulkan, model):
    check(model, 2, accelerator="1/2")


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("model", ONE_OF_EACH + slow(LATER_FOLDERS), ids=str)
def test_every_family_on_workers(cpu_workers, model, split):
    check(model, None, workers=cpu_workers[:2], split=split)


@pytest.mark.parametrize("model", LATER_GGUFS, ids=str)
def test_later_families_on_three_nodes(cpu_workers, model):
    check(model, None, workers=cpu_workers[:2], split="tensor")


@pytest.mark.parametrize("model", slow(LATER_GGUFS), ids=str)
def test_later_families_with_a_third_on_a_gpu(vulkan, model):
    check(model, 2, accelerator="1/3")


@pytest.mark.parametrize("fraction", ["1/3", *slow(["0.9", "5%"])])
def test_any_fraction(vulkan, fraction):
    check(LLAMA, 2, accelerator=fraction)


@pytest.mark.parametrize(("layers", "shards"), [(1, 2), (99, 1)])
def test_whole_layers_on_a_gpu(vulkan, layers, shards):
    check(LLAMA, shards, accelerator=None, gpu_layers=layers)


@pytest.mark.parametrize("name", ["qwen3-moe", SHARING_NAMES[0], *slow(SHARING_NAMES[1:])])
def test_routed_experts_on_the_cpu_and_the_rest_on_a_gpu(vulkan, name):
    check(TinyModel(name), 2, accelerator=None, cpu_moe=True)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", slow(["glm4-moe", "gemma4-moe"]))
def test_shared_experts_on_one_nodes_gpu_and_other_nodes_cpus(vulkan, cpu_workers, name, split):
    flags = {"accelerator": None, "cpu_moe": True}
    check(TinyModel(name), None, workers=cpu_workers[:2], split=split, **flags)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_any_number_of_workers(cpu_workers, count, split):
    """The model has two KV heads, so from two workers on there are more shards than those."""
    shards = count + 1 if split == "tensor" else None
    check(LLAMA, shards, workers=cpu_workers[:count], split=split)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("shares", ["0,1,1", "5,1,2", "1,0,1", "0,0,1"])
def test_any_shares(cpu_workers, shares, split):
    check(LLAMA, None, workers=cpu_workers[:2], split=split, shares=shares)


@pytest.mark.slow
def test_fractions_on_several_nodes(vulkan, cpu_workers):
    with running_workers(1, "--accelerator", "1/2") as (worker,):
        for split, fraction in itertools.product(SPLITS, ("0", "1/3", "1/2", "1")):
            workers = [worker.address, cpu_workers[0]]
            check(LLAMA, None, workers=workers, split=split, accelerator=fraction)


def test_a_seed_gives_one_reply_on_every_split(cpu_workers):
    replies = []
    for options in ({}, *({"workers": cpu_workers[:2], "split": split} for split in SPLITS)):
        with load(LLAMA, **options) as llm:
            pieces = llm.generate(LLAMA.ids, max_tokens=20, seed=3, ignore_eos=True)
            replies.append([piece.id for piece in pieces])
    assert replies[0] == replies[1] == replies[2]
    assert len(set(replies[0])) > 5


@pytest.mark.parametrize("fraction", [0, "1/2", 1])
@pytest.mark.parametrize("model", [LLAMA, TinyModel("gemma3")], ids=str)
def test_chunked_prefill_equals_token_by_token(monkeypatch, model, fraction):
    if fraction:
        require_vulkan()
    with load(model, accelerator=fraction) as llm:
        ids = model.ids[:70]
        at_once = llm.logits(ids)
        for rows in (1, 27):
            monkeypatch.setattr("dllama.engine.requests.Scoring.most_wanted", rows)
            assert worst_row_error(llm.logits(ids), at_once) < 1e-4


def test_shards_agree_on_nearly_tied_experts(tmp_path, vulkan, cpu_workers):
    """Experts 0, 1 and 2 tie but for rounding, and are one expert with its channels reordered.

    Any choice among them gives the same result, provided that every shard makes the same one.
    """
    import ml_dtypes  # noqa: F401  (teaches NumPy the file's bfloat16)

    folder, rng = edited_folder("qwen3-moe", tmp_path), np.random.default_rng(0)
    tensors = {k: v.astype(np.float32) for k, v in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("mlp.gate.weight")]:
        router, mlp = tensors[name], name.removesuffix("gate.weight")
        for twin in (1, 2):
            router[twin] = router[0] * (1 + rng.normal(0, 1e-7, router.shape[1]))
            order = rng.permutation(len(tensors[f"{mlp}experts.0.up_proj.weight"]))
            for role, axis in (("gate", 0), ("up", 0), ("down", 1)):
                first = tensors[f"{mlp}experts.0.{role}_proj.weight"]
                tensors[f"{mlp}experts.{twin}.{role}_proj.weight"] = first.take(order, axis)
    save_file(tensors, folder / "model.safetensors")
    results = []
    for options in ({}, {"accelerator": "1/2", "workers": cpu_workers[:2], "split": "tensor"}):
        with dllama.load(folder, **{"accelerator": 0} | MIXTURE.options | options) as llm:
            results.append(llm.logits(MIXTURE.ids))
    assert worst_row_error(results[1], results[0]) < 1e-4


@pytest.mark.parametrize("fraction", [0, "1/2"])
def test_mixed_block_formats_that_straddle_the_cuts(cpu_workers, fraction):
    """Heads of 64 columns end inside the blocks of 256."""
    if fraction:
        require_vulkan()
    sizes = {"dim": 256, "hidden": 768, "heads": 8, "kv_heads": 2, "head_dim": 64, "vocab": 300}
    config = Decoder(
        family="llama", layers=2, context=64, rope=RopeConfig(dims=64), **sizes
    ).config()
    kinds = itertools.cycle(sorted(FORMATS, key=lambda name: FORMATS[name].block_values))
    checkpoint = random_checkpoint(
        "mixed", config, lambda name: "q4_k" if "attn_output" in name else next(kinds)
    )
    assert_cut_changes_nothing(checkpoint, accelerator=fraction, workers=tuple(cpu_workers[:2]))


@pytest.mark.parametrize("fraction", [0, "1/3"])
@pytest.mark.parametrize("name", ["rwkv4", "rwkv6", "rwkv7", "latent", "mixture"])
def test_blocks_of_256_with_fewer_of_them_than_shards(cpu_workers, name, fraction):
    if fraction:
        require_vulkan()
    mixture = replace(
        SMALL, dim=256, head_dim=32, hidden=768, layers=2, experts=7, active_experts=2
    )
    config = sample_of(SHAPES[name]) if name in SHAPES else mixture.config()
    checkpoint = random_checkpoint(name, config, "q4_k")
    assert_cut_changes_nothing(checkpoint, accelerator=fraction, workers=tuple(cpu_workers[:3]))


STRADDLING = {
    "tiles of 1.5 blocks": DeltaNet(heads=6, groups=3, key_size=128, value_size=128, tiled=True),
    "three tiles": DeltaNet(heads=18, groups=6, key_size=32, value_size=128, tiled=True),
    "groups of 1.5 blocks": DeltaNet(heads=12, groups=4, key_size=32, value_size=128),
    "mamba": Mamba(heads=16, groups=4, key_size=128, value_size=80),
}


@pytest.mark.parametrize("shares", [(1, 1, 1), *slow([(1, 4, 1)])], ids=str)
@pytest.mark.parametrize("fraction", [0, *slow(["1/3"])])
@pytest.mark.parametrize("name", STRADDLING)
def test_recurrent_heads_that_share_blocks_of_the_output(cpu_workers, name, fraction, shares):
    if fraction:
        require_vulkan()
    checkpoint = random_checkpoint(name, replace(DENSE, layers=((STRADDLING[name],),) * 2), "q4_k")
    assert checkpoint.formats["blk.0.ssm_out.weight"] == "q4_k"
    workers = tuple(cpu_workers[:2])
    assert_cut_changes_nothing(checkpoint, accelerator=fraction, workers=workers, shares=shares)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.slow
def test_every_block_in_whole_layers_on_a_gpu_beside_a_worker(vulkan, cpu_workers, name):
    checkpoint = random_checkpoint(name, SHAPES[name], "f32")
    for workers in ((), tuple(cpu_workers[:1])):
        assert_cut_changes_nothing(checkpoint, accelerator=None, gpu_layers=2, workers=workers)


def assert_cut_changes_nothing(checkpoint, **flags):
    results = []
    for cut in ({}, flags):
        exact = {"buffer_float_type": "f32", "kv_type": "f32", "accelerator": 0, "split": "tensor"}
        with LLM(Engine(checkpoint, Options(**exact | cut))) as llm:
            results.append(llm.logits(range(10)))
    assert worst_row_error(results[1], results[0]) < 1e-4
