"""`serve` without a model: what it offers, loads and logs, and llama-server's routes."""

import json
import os
import re
import shutil

import openai
import pytest

from dllama.engine.options import Options
from dllama.errors import UsageError
from dllama.library.open import open_as_stored
from dllama.library.sampling_defaults import sampling_defaults
from dllama.library.write import write_gguf
from dllama.server.catalog import LocalModels, NamedModels
from dllama.server.infill import Infill
from support.infill_models import KINDS, infill_model
from support.paths import FIXTURES
from support.servers import CHAT, Server, eventually, user

LLAMA_SERVER = json.loads((FIXTURES / "infill" / "expected.json").read_text("utf-8"))
FOLDER = "owner/tiny"


def coder(kind):
    return f"code/{kind}:model.gguf"


def fill_stores(home):
    for kind in KINDS:
        folder = home / ".lmstudio/models/code" / kind
        folder.mkdir(parents=True)
        shutil.copy(infill_model(kind, home), folder / "model.gguf")
    (home / ".lmstudio/models/code/broken").mkdir()
    (home / ".lmstudio/models/code/broken/model.gguf").write_bytes(b"GGUF")

    store = home / ".ollama/models"
    manifests = store / "manifests/registry.ollama.ai/library/pocket"
    for folder in (manifests, store / "blobs"):
        folder.mkdir(parents=True)
    shutil.copy(FIXTURES / "qwen3/model.gguf", store / "blobs/sha256-00")
    (store / "blobs/sha256-01").write_text("You are Mario.")
    (store / "blobs/sha256-02").write_text('{"temperature": 0, "num_ctx": 8}')
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:0{number}"}
        for number, kind in enumerate(("model", "system", "params"))
    ]
    (manifests / "latest").write_text(json.dumps({"layers": layers}))

    repo = home / "hub/models--owner--tiny"
    folder = shutil.copytree(FIXTURES / "qwen3/hf", repo / "snapshots/0")
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("0")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    fill_stores(home)
    places = {"HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    places["OLLAMA_MODELS"] = str(home / ".ollama/models")
    flags = "--verbose", "--sampling", "model"
    with (
        (home / "log").open("w") as log,
        Server(*flags, key="hush", env=os.environ | places, stderr=log) as running,
    ):
        running.log = (home / "log").read_text
        yield running


def loaded(server):
    return [model.model for model in server.ollama.ps().models]


def test_every_store_is_offered_less_what_cannot_run(server):
    names = [*map(coder, sorted(KINDS)), FOLDER, "pocket:latest"]
    assert [model.id for model in server.client.models.list()] == names
    listed = server.ollama.list().models
    assert [model.model for model in listed] == [*names[:-2], f"{FOLDER}:latest", names[-1]]
    assert listed[-1].size == (FIXTURES / "qwen3/model.gguf").stat().st_size
    assert "insert" in server.ollama.show(coder("qwen")).capabilities
    shown = server.ollama.show("pocket")
    assert "insert" not in shown.capabilities and shown.details.family == "qwen3"
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.answer("/api/version")["version"])
    assert server.answer("/props?model=pocket")["chat_template"] == shown.template != ""


@pytest.mark.parametrize("name", ["absent/model", str(FIXTURES / "llama/model.gguf")])
def test_a_name_is_neither_downloaded_nor_opened(server, name):
    with pytest.raises(openai.NotFoundError, match="not found"):
        server.chat("Hi", model=name)


def test_a_model_loads_when_asked_for_and_leaves_when_its_time_is_up(server):
    assert server.ollama.generate("pocket").done_reason == "load"
    assert loaded(server)[0] == "pocket:latest"
    reply = server.ollama.chat("pocket", [user("Hi")], options={"num_predict": 2}, keep_alive=0)
    assert reply.eval_count == 2
    eventually(lambda: "pocket:latest" not in loaded(server))


def test_a_modelfile_gives_the_system_prompt_and_a_thought_that_cannot_be_is_logged(server):
    for messages in ([user("Ciao")], [{"role": "system", "content": "Be brief."}, user("Ciao")]):
        server.ollama.chat("pocket", messages, options={"num_predict": 1})
    for system in ("You are Mario.", "Be brief."):
        shown = rf"'<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nCiao"
        eventually(lambda shown=shown: shown in server.log())
    server.ollama.chat(coder("deepseek"), [user("Hi")], think=True, options={"num_predict": 1})
    eventually(lambda: "passed_over=thinking" in server.log())


def test_a_converted_model_keeps_its_sampling_defaults(tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen3/hf", tmp_path / "model")
    own = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(own))
    write_gguf(open_as_stored(str(folder)), tmp_path / "o.gguf")
    assert sampling_defaults(open_as_stored(str(tmp_path / "o.gguf"))) == own


def test_a_chat_models_float_types_spare_an_encoder_and_names_must_differ():
    chat, encoder = str(FIXTURES / "llama/hf"), str(FIXTURES / "encoders/bert/hf")
    catalog = NamedModels({chat: "a", encoder: "b"}, Options(weights_float_type="q40"))
    assert [offer.options.weights_float_type for offer in catalog.offers] == ["q40", None]
    with pytest.raises(UsageError, match="two models would be called"):
        NamedModels({chat: "a", encoder: "A:latest"}, Options())


def test_an_adapter_goes_to_the_last_chat_model_alone():
    paths = (str(FIXTURES / name) for name in ("llama/model.gguf", "llama/hf", "encoders/bert/hf"))
    options = Options(lora=str(FIXTURES / "adapters/llama"))
    offers = NamedModels(dict(zip(paths, "abc", strict=True)), options).offers
    assert [bool(offer.open().config.amendments) for offer in offers] == [False, True, False]
    with pytest.raises(UsageError, match="--lora is for one model"):
        LocalModels(options)


@pytest.mark.parametrize(
    ("settings", "kept"), [({"least_indent": 2}, "a\n  b\n "), ({"seconds": 1e-9}, "a\n")]
)
def test_a_suggestion_ends_with_its_block_or_its_time(settings, kept):
    tokenizer = open_as_stored(str(FIXTURES / "qwen3/hf")).tokenizer
    stream, text = Infill("", **settings).stream(tokenizer, ()), ""
    for token in tokenizer.encode("a\n  b\n c\nd"):
        text += "" if stream.stopped else stream.push(token)
    assert text + stream.flush() == kept


@pytest.mark.parametrize("model", [FOLDER, "pocket"])
def test_sampling_defaults_come_from_the_model(server, model):
    def replies(**body):
        body |= {"model": model, "prompt": "a", "n": 8, "seed": 1}
        return {choice["text"] for choice in server.answer("/completions", body)["choices"]}

    assert replies() == replies(temperature=0) != replies(temperature=1)


def test_a_request_gets_one_line_in_the_log(server):
    body = {"model": FOLDER, "messages": [user("Hi\nthere")], "max_tokens": 3, "odd\nfield": 1}
    prompt = server.answer(f"{CHAT}?key=hush", body)["usage"]["prompt_tokens"]
    eventually(lambda: r"Hi\nthere" in server.log())
    line = (
        rf"^[-\d]+ [:\d]+ .*POST {CHAT} 200 model={FOLDER} prompt={prompt} cached=0 generated=3 "
        r"prefill=\S+ decode=\S+ time=\S+ passed_over='odd\\nfield'$"
    )
    assert len(re.findall(line, server.log(), re.M)) == 1, server.log()
    assert "hush" not in server.log()


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_and_gaps_are_those_of_llama_server(server, kind):
    for path, body, expected in LLAMA_SERVER[kind]:
        answer = server.answer(path, body | {"model": coder(kind), "n_predict": 1})
        if path == "/infill":
            assert answer["tokens_evaluated"] == expected["tokens_evaluated"]
            # llama-server spells SentencePiece's tokens, and drops the prompt's first space.
            shown = repr(re.sub(r"(?<!fim)▁", " ", expected["prompt"]))[1:]
            eventually(lambda shown=shown: shown in server.log())
        else:
            assert answer == expected


def test_a_suffix_fills_the_gap_in_openais_and_ollamas_dialects(server):
    name = coder("starcoder")
    reply = server.complete("left", suffix="right", model=name, max_tokens=4)
    options = {"temperature": 0, "num_predict": 4}
    other = server.ollama.generate(name, "left", suffix="right", options=options)
    assert other.response == reply.choices[0].text
    eventually(lambda: server.log().count("'<fim_prefix>left<fim_suffix>right<fim_middle>'") == 2)
    with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle tokens"):
        server.complete("left", suffix="right", model=FOLDER)
