"""`list`, `pull`, `show`, `rm`, `ps` and `run`, on stores of their own."""

import json
import os
import shutil

import pytest

from dllama.cli import main
from dllama.errors import UsageError
from dllama.library import stores
from dllama.library.open import open_checkpoint
from support.paths import FIXTURES
from support.servers import Server
from support.workers import dllama, dllama_json

GGUF, CPU = FIXTURES / "qwen3/model.gguf", ("--accelerator", 0, "--nthreads", 1)
STUDIO = "maker/tiny:tiny-Q8_0.gguf"


def cached(repo, files):
    """As the hub's client lays them out."""
    for folder in ("refs", "blobs", "snapshots/0"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text("0")
    for name, source in files.items():
        shutil.copy(source, repo / "blobs" / name.upper())
        (repo / "snapshots/0" / name).symlink_to(f"../../blobs/{name.upper()}")


@pytest.fixture
def home(tmp_path):
    cached(
        tmp_path / "hub/models--a--folder", {f.name: f for f in (FIXTURES / "qwen3/hf").iterdir()}
    )
    cached(tmp_path / "hub/models--a--quants", dict.fromkeys(("m-Q4_0.gguf", "m-Q8_0.gguf"), GGUF))
    store, studio = tmp_path / ".ollama/models", tmp_path / ".lmstudio/models/maker/tiny"
    manifests = store / "manifests/registry.ollama.ai/library/mario"
    for folder in (manifests, store / "blobs", studio):
        folder.mkdir(parents=True)
    shutil.copy(GGUF, studio / "tiny-Q8_0.gguf")
    shutil.copy(GGUF, store / "blobs/model")
    (store / "blobs/system").write_text("Be Mario.")
    (store / "blobs/params").write_text('{"temperature": 0}')
    kinds = "model", "system", "params"
    layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": k} for k in kinds]
    (manifests / "latest").write_text(json.dumps({"layers": layers}))
    return tmp_path


@pytest.fixture
def env(home):
    places = {"HOME": home, "HF_HUB_CACHE": home / "hub", "DLLAMA_CACHE": home / "cache"}
    return os.environ | {"OLLAMA_MODELS": home / ".ollama/models", "HF_HUB_OFFLINE": "1"} | places


@pytest.fixture
def at_home(env, home, monkeypatch):
    """For commands that run in this process."""
    for name in ("HOME", "DLLAMA_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(env[name]))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hub"))


def listed(env):
    return {model["name"]: model for model in dllama_json("list", env=env)["models"]}


@pytest.mark.slow
def test_rm_frees_what_list_shows_and_nothing_else(home, env):
    for model in ("a/folder", "mario"):
        flags = "--prompt", "a", "--max-tokens", 1, "--weights-float-type", "q80", *CPU
        dllama_json("inference", model, *flags, env=env)
    models, copies = listed(env), list((home / "cache/weights").iterdir())
    quants = ["a/quants:m-Q4_0.gguf", "a/quants:m-Q8_0.gguf"]
    assert list(models) == ["a/folder", *quants, STUDIO, "mario:latest"]
    assert sum(m["converted_bytes"] for m in models.values()) == sum(
        c.stat().st_size for c in copies
    )
    assert models["a/folder"]["converted_bytes"] and models[STUDIO]["bytes"] == GGUF.stat().st_size

    unasked = dllama("rm", "a/folder", env=env, input="y\n")
    assert unasked.returncode == 2 and "models--a--folder" in unasked.stderr
    assert "may mean" in dllama("rm", "a/quants", "--yes", env=env).stderr
    assert "belongs to LM Studio" in dllama("rm", STUDIO, "--yes", env=env).stderr
    assert listed(env) == models

    for name in ("A/Folder", "a/quants:q4_0", "mario"):
        assert dllama_json("rm", name, "--yes", env=env)["bytes"]
    assert list(listed(env)) == [quants[1], STUDIO, "mario:latest"]
    assert not any(path.exists() for path in (*copies, home / "hub/models--a--folder"))
    assert [blob.name for blob in home.glob("hub/*/blobs/*")] == ["M-Q8_0.GGUF"]


def test_show_and_pull_find_other_programs_models_and_convert_nothing(home, env):
    shown = dllama_json("show", "-m", "a/folder", "--max-seq-len", 64, env=env)
    assert (shown["family"], shown["context"], shown["max_context"]) == ("qwen3", 64, 256)
    assert (
        shown["memory_bytes"] > shown["weight_bytes"] > 0 and not (home / "cache/weights").exists()
    )
    (file,) = dllama_json("pull", "maker/tiny:q8_0", env=env)["files"]
    assert file == str(home / ".lmstudio/models/maker/tiny/tiny-Q8_0.gguf")
    assert "`dllama pull` downloads it" in dllama("show", "a/absent", env=env).stderr


def test_run_sends_a_pipe_and_a_prompt_as_one_message_with_the_models_settings(env):
    flags = "--max-tokens", 12, *CPU
    ran = dllama_json("run", "mario", "Sum", "up.", *flags, input="One\r\ntwo\r\n", env=env)
    assert [m["content"] for m in ran["messages"][:2]] == ["Be Mario.", "One\ntwo\n\nSum up."]
    greedy = "--system", "Be Mario.", "--temperature", 0, *flags
    assert dllama_json("run", GGUF, "One\ntwo\n\nSum up.", *greedy, input="", env=env) == ran


def test_a_context_that_is_lowered_says_so(env):
    done = dllama(
        "run", GGUF, "Hi", "--max-seq-len", 999, "--max-tokens", 1, *CPU, input="", env=env
    )
    assert done.returncode == 0 and "--max-seq-len is lowered to 256" in done.stderr


def test_ps_lists_what_a_server_has_loaded(env):
    with Server("--model", "mario", key="hush", env=env) as server:
        port = server.client.base_url.port
        assert "wants its key" in dllama("ps", "--port", port).stderr
        (model,) = dllama_json("ps", "--port", port, "--api-key", "hush")["models"]
    assert (model["name"], model["context_length"]) == ("mario:latest", 256)


def test_stores_are_found_where_their_programs_keep_them(home, at_home, monkeypatch):
    (home / ".ollama").rename(home / "service")
    unusable = home / ("long" * 100)  # it raises, as a closed one does for all but root
    monkeypatch.setattr(stores, "_OLLAMA_STORES", (unusable, home / "service/models"))
    monkeypatch.delenv("OLLAMA_MODELS")
    assert stores.in_other_programs("mario").path == home / "service/models/blobs/model"

    settings = home / ".lmstudio/settings.json"
    for damaged in ("{", "[]", "{}", '{"downloadsFolder": 1}', '{"downloadsFolder": "\\u0000"}'):
        settings.write_text(damaged)
        assert [model.name for model in stores.in_lm_studio()] == [STUDIO]
    (home / ".lmstudio/models").rename(home / "disk")
    settings.write_text(json.dumps({"downloadsFolder": str(home / "disk")}))
    assert stores.in_other_programs(STUDIO).path == home / "disk/maker/tiny/tiny-Q8_0.gguf"


def test_rm_of_a_path_deletes_its_copies_alone(home, at_home):
    mine, other = (shutil.copytree(FIXTURES / "qwen3/hf", home / f"{n}/hf") for n in "ab")
    open_checkpoint(str(other))
    kept = [*(home / "cache/weights").iterdir()]
    open_checkpoint(str(mine))
    main.run(["rm", "-y", str(mine)])
    assert [*(home / "cache/weights").iterdir()] == kept
    with pytest.raises(UsageError, match="never deleted"):
        main.run(["rm", "-y", str(mine)])
    assert (mine / "model.safetensors").exists()


@pytest.mark.parametrize("name", ["llama3.2", "qwen2.5-coder", "smollm2:135m"])
def test_an_absent_name_of_ollamas_gets_a_cure(at_home, name):
    with pytest.raises(UsageError, match="`dllama list` shows"):
        main.run(["pull", name])


def test_run_blames_a_model_for_its_own_settings(home, at_home, monkeypatch):
    (home / ".ollama/models/blobs/params").write_text('{"top_p": 7}')
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(UsageError, match="sampling defaults of mario are unusable: --top-p"):
        main.run(["run", "mario", "Hi"])


def test_the_first_line_names_an_adapter(capsys):
    adapter = FIXTURES / "adapters/llama"
    flags = "--lora", adapter, "--lora-scale", 0.5, "--prompt", "a", "--max-tokens", 1, *CPU
    main.run(["inference", *map(str, (FIXTURES / "llama/hf", *flags))])
    assert f"hf with the adapter {adapter} at scale 0.5: llama" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["m-Q8_0.gguf", "gguf/m-Q8_0.gguf"])
def test_rm_of_a_folder_keeps_the_other_models_in_its_repository(home, at_home, file):
    (path := home / "hub/models--a--folder/snapshots/0" / file).parent.mkdir(exist_ok=True)
    shutil.copy(GGUF, path)
    main.run(["rm", "-y", "a/folder"])
    assert [m.name for m in stores.in_hub_cache() if "folder" in m.name] == [f"a/folder:{file}"]
