"""Hub names, against a stand-in for the Hugging Face hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import gguf
import numpy as np
import pytest

from dllama.library.quants import pick_quant
from support.model_files import edited_gguf, pickled_folder
from support.tiny_models import FIXTURES, edited_folder

COMMIT = "c0ffee" + "0" * 34
# The hub's client reads its address once, as it is imported: hence a process of its own.
CLIENT = """
import json, sys
from dllama.errors import DllamaError, UsageError
from dllama.library.adapter import open_adapter
from dllama.library.open import open_checkpoint, open_tokenizer

def attempt(model, tokenizer=None, adapter=None):
    try:
        if adapter:
            return [path.name for path in open_adapter(adapter).files]
        if model is None:
            return open_tokenizer(tokenizer).size
        return [path.name for path in open_checkpoint(model, tokenizer).files]
    except DllamaError as error:
        return ("UsageError: " if isinstance(error, UsageError) else "DllamaError: ") + str(error)

names = json.loads(sys.argv[1])
results = [attempt(name) if isinstance(name, str) else attempt(*name) for name in names]
print(json.dumps([results, "huggingface_hub.hf_api" in sys.modules]))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)|/([^/]+/[^/]+)/resolve/\w+/(.+)", path)
        repo, name = (found[1] or found[2], found[3]) if found else (None, None)
        files = self.server.repos.get(repo)
        if files is None:
            self.reply(404, b"{}", **{"X-Error-Code": "RepoNotFound"})
        elif name is None:
            siblings = [{"rfilename": n, "size": path.stat().st_size} for n, path in files.items()]
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode())
        elif repo == "test/moved":
            self.reply(307, b"", Location=self.path.replace("/moved/", "/gguf/"))
        elif repo == "test/gated":
            self.reply(401, b"{}", **{"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self.reply(404, b"{}", **{"X-Error-Code": "EntryNotFound"})
        else:
            data = files[name].read_bytes()
            self.send_file(name, data, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def send_file(self, name, data, headers):
        status, wanted = 200, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.server.serves_ranges:
            headers["Accept-Ranges"] = "bytes"
            if wanted:
                status, data = 206, data[int(wanted[1]) : int(wanted[2]) + 1]
        if self.command == "GET":
            self.server.sent[name] += len(data)
        self.reply(status, data, **headers)

    def reply(self, status, body, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.repos, self.requests = folder, {}, []
        self.serves_ranges, self.sent = True, Counter()

    def add(self, repo, folder):
        self.repos[repo] = {path.name: path for path in folder.iterdir()}

    def open(self, *names):
        """What each name opens as, or its error."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.folder / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        self.requests.clear()
        self.sent.clear()
        command = [sys.executable, "-c", CLIENT, json.dumps(names)]
        output = subprocess.check_output(command, env=environment, cwd=self.folder)
        results, self.client_was_imported = json.loads(output)
        return results

    def fetched(self):
        return {path.rsplit("/", 1)[1] for path in self.requests if "/resolve/" in path}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path):
    server = Hub(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.stop()


def test_a_folder_is_fetched_once_and_without_extras(hub):
    hub.add("test/mistral", FIXTURES / "mistral/hf")
    wanted = set(hub.repos["test/mistral"])
    parts = sorted(name for name in wanted if name.endswith(".safetensors"))
    extras = ("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx")
    hub.repos["test/mistral"] |= dict.fromkeys(extras, FIXTURES / "README.md")

    assert hub.open([None, "test/mistral"]) == [384]
    assert not hub.fetched() & set(parts)
    assert hub.open("test/mistral") == [parts]  # as after an interrupted download
    assert hub.fetched() == wanted
    assert hub.open("test/mistral") == [parts]
    assert not hub.requests and not hub.client_was_imported


def test_an_adapter_is_fetched_without_its_trainers_checkpoints(hub):
    files = ["adapter_config.json", "adapter_model.safetensors"]
    hub.repos["test/lora"] = {
        at + name: FIXTURES / "adapters/llama" / name for at in ("", "last/") for name in files
    }
    names = [[None, None, name] for name in ("https://huggingface.co/test/lora", "test/lora")]
    assert hub.open(*names) == [files] * 2 and set(hub.sent) == set(files)
    assert hub.open(*names) == [files] * 2 and not hub.requests


def test_a_quant_is_picked_once_and_an_address_is_a_name(hub):
    files = [f"tiny-{quant}.gguf" for quant in ("F16", "Q4_K_M", "Q8_0")]
    hub.repos["test/tiny"] = dict.fromkeys(files, FIXTURES / "llama/model.gguf")
    assert hub.open("test/tiny") == [[files[1]]]
    assert hub.open("test/tiny", "hf.co/test/tiny:latest") == [[files[1]]] * 2 and not hub.requests
    page = "https://huggingface.co/test/tiny"
    names = (
        "hf.co/test/tiny:q8_0",
        f"{page}/resolve/main/{files[0]}?download=true",
        f"{page}/tree/v2",
    )
    *found, refusal = hub.open(*names)
    assert found == [[files[2]], [files[0]]] and "names a revision" in refusal


@pytest.mark.parametrize(("memory", "picked"), [(99, "Q4_K_M"), (4, "Q3_K_S"), (1, "Q4_K_M")])
def test_the_picked_quant_fits_if_any_does(memory, picked):
    sizes = {"m-IQ2_XS.gguf": 2, "m-Q3_K_S.gguf": 3, "m-Q4_K_M.gguf": 4, "m-BF16.gguf": 16}
    assert pick_quant("a/b", list(sizes), sizes, memory) == f"m-{picked}.gguf"
    assert pick_quant("a/b", [*sizes, "other-Q4_0.gguf"], sizes, memory) is None


def test_a_file_of_ranks_is_fetched_where_it_is_the_tokenizer(hub):
    model = {path.name: path for path in (FIXTURES / "qwen3/hf").iterdir()}
    bare = {name: path for name, path in model.items() if "token" not in name}
    tekken = {"tekken.json": FIXTURES / "ranks/tekken.json"}
    hub.repos["test/both"], hub.repos["test/tekken"] = model | tekken, bare | tekken
    hub.repos["test/kimi"] = bare | {
        "tiktoken.model": FIXTURES / "ranks/tiktoken.model",
        "tokenizer_config.json": FIXTURES / "ranks/kimi_tokenizer_config.json",
        "tokenization_kimi.py": FIXTURES / "README.md",
    }
    hub.repos["test/native"] = tekken
    assert hub.open([None, "test/both"]) == [384]
    assert "tekken.json" not in hub.fetched()
    names = ["test/tekken", [None, "test/kimi"], [None, "test/native:tekken.json"]]
    assert hub.open(*names) == [["model.safetensors"], 628, 384]
    assert "tokenization_kimi.py" not in hub.fetched()
    assert hub.open(*names) == [["model.safetensors"], 628, 384]
    assert not hub.requests


def test_a_file_or_a_quantisation_is_picked(hub, tmp_path):
    edited_gguf("qwen3", tmp_path / "tiny-Q8_0.gguf", split_max_tensors=15)
    parts = sorted(tmp_path.glob("*.gguf"))
    whole = ["tiny-Q4_K.gguf", "tiny.Q4_K_M.gguf", "tiny-BF16.gguf", "tiny-F16.gguf"]
    hub.repos["test/gguf"] = {
        **dict.fromkeys([*whole, "mmproj-F16.gguf"], FIXTURES / "qwen3/model.gguf"),
        **{f"Q8_0/{part.name}": part for part in parts},
        "tiny_q40.m": FIXTURES / "qwen3/model_q40.m",
        "tiny.t": FIXTURES / "qwen3/tokenizer.t",
    }
    names = [f"test/gguf:{pick}" for pick in ("Q4_K", "q4_k_m", "tiny-BF16.gguf", "F16", "Q8_0")]
    names.append(["test/gguf:q40", "test/gguf:tiny.t"])
    expected = [*([name] for name in whole), [part.name for part in parts], ["tiny_q40.m"]]
    assert hub.open(*names) == expected
    assert hub.open(*names) == expected
    assert not hub.requests and not hub.client_was_imported


def test_pytorch_and_rwkv_cpp_files_are_picked(hub, tmp_path):
    hub.repos["test/rwkv"] = {
        "tiny-v7.pth": FIXTURES / "rwkv7/model.pth",
        "tiny-FP16.bin": FIXTURES / "rwkv7/model.bin",
        "tiny-BF16.bin": FIXTURES / "README.md",
        "tiny-BF16.gguf": FIXTURES / "rwkv7/model.gguf",
    }
    hub.add("test/v4", pickled_folder("rwkv4", tmp_path, parts=2))
    names = [*(f"test/rwkv:{pick}" for pick in ("tiny-v7.pth", "fp16", "bf16")), "test/v4"]
    parts = ["pytorch_model-0.bin", "pytorch_model-1.bin"]
    expected = [["tiny-v7.pth"], ["tiny-FP16.bin"], ["tiny-BF16.gguf"], parts]
    *opened, unpicked = hub.open(*names, "test/rwkv")
    assert opened == expected and "tiny-FP16.bin, tiny-v7.pth" in unpicked
    assert hub.open(*names) == expected
    assert not hub.requests


def test_failures_name_their_cause(hub, tmp_path):
    hub.add("test/gated", FIXTURES / "llama/hf")
    hub.add("test/bart", edited_folder("llama", tmp_path, model_type="bart"))
    hub.repos["test/gguf"] = dict.fromkeys(["a-Q8_0.gguf", "b-Q8_0.gguf"], FIXTURES / "README.md")
    hub.repos["test/part"] = {"a-Q8_0-00001-of-00002.gguf": FIXTURES / "README.md"}
    causes = {
        "test/gated": "is gated",
        "test/part:Q8_0": "lacks the part a-Q8_0-00002-of-00002.gguf",
        "test/unknown": "neither a file nor a model on the Hugging Face hub",
        "test/bart": "'bart' is not implemented",
        "test/gguf": "from a-Q8_0.gguf, b-Q8_0.gguf",
        "test/gguf:Q8_0": "no single file for 'Q8_0'",
        "test/gguf:Q2_K": "no single file for 'Q2_K'",
    }
    for message, cause in zip(hub.open(*causes), causes.values(), strict=True):
        assert message.startswith("UsageError") and cause in message and "\n" not in message
    assert hub.fetched() == {"config.json"}


def test_scales_that_only_the_index_shows_are_refused_before_the_weights(hub, tmp_path):
    index = (folder := edited_folder("mistral", tmp_path)) / "model.safetensors.index.json"
    parts = json.loads(index.read_text())["weight_map"]
    parts["model.layers.0.mlp.up_proj.weight_scale"] = min(parts.values())
    index.write_text(json.dumps({"weight_map": parts}))
    hub.add("test/fp8", folder)
    assert "ModelOpt" in hub.open("test/fp8")[0]
    assert not hub.fetched() & {*parts.values()}


MEGABYTE = 1 << 20


def heavy_gguf(path, keys=None, last=None, **writer_options):
    """A model that is mostly weights, with a header that takes several requests."""

    def enlarge(tensors):
        tensors["token_embd.weight"] = np.zeros((16384, 64), np.float32), None
        tensors |= last or {}

    notes = {"general.tags": [f"tag {number}" for number in range(10_000)]}
    return edited_gguf("qwen3", path, notes | (keys or {}), enlarge, **writer_options)


def test_an_unsupported_gguf_is_refused_from_its_header(hub, tmp_path):
    keys = {
        "'falcon' is not implemented": {"general.architecture": "falcon"},
        "qwen3.attention.causal is not implemented": {"qwen3.attention.causal": False},
        "'blk.2.attn_norm.weight' is missing": {"qwen3.block_count": 3},
        "'unheard-of'": {"tokenizer.ggml.pre": "unheard-of"},
    }
    files = {cause: heavy_gguf(tmp_path / f"{i}.gguf", keys[cause]) for i, cause in enumerate(keys)}
    files["truncated"] = heavy_gguf(tmp_path / "cut.gguf")
    os.truncate(files["truncated"], 3 * MEGABYTE)
    odd = {"odd": (np.zeros(4, np.int32), gguf.GGMLQuantizationType.I32)}
    heavy_gguf(tmp_path / "split.gguf", last=odd, split_max_tensors=15)
    files["00002.gguf: the tensor type I32"] = tmp_path / "split-00001-of-00002.gguf"
    hub.repos["test/gguf"] = {path.name: path for path in tmp_path.glob("*.gguf")}
    hub.repos["test/gguf"]["again.gguf"] = tmp_path / "1.gguf"
    hub.repos["test/moved"] = hub.repos["test/gguf"]

    names = [f"test/gguf:{path.name}" for path in files.values()]
    *messages, redirected = hub.open(*names, "test/moved:again.gguf")
    for message, cause in zip(messages, files, strict=True):
        assert message.startswith("UsageError: test/gguf:") and cause in message
    assert "attention.causal" in redirected
    assert 0 < max(hub.sent.values()) < MEGABYTE
    assert not list((tmp_path / "home").rglob("*.gguf"))


def test_what_passes_its_header_is_downloaded(hub, tmp_path):
    hub.repos["test/gguf"] = {
        "factors.gguf": FIXTURES / "phi3-longrope/model.gguf",  # settings that lie in tensors
        "odd.gguf": edited_gguf("qwen3", tmp_path / "m.gguf", {"tokenizer.ggml.pre": "unheard-of"}),
    }
    names = "test/gguf:factors.gguf", ["test/gguf:odd.gguf", str(FIXTURES / "qwen3/hf")]
    assert hub.open(*names) == [["factors.gguf"], ["odd.gguf"]]


def test_without_ranges_a_gguf_is_fetched_once_and_then_judged(hub, tmp_path):
    path = heavy_gguf(tmp_path / "m.gguf", {"general.architecture": "falcon"})
    hub.repos["test/gguf"], hub.serves_ranges = {"m.gguf": path}, False
    assert "'falcon' is not implemented" in hub.open("test/gguf:m.gguf")[0]
    assert hub.sent == {"m.gguf": path.stat().st_size}


def test_an_unreachable_hub_is_a_failure_at_run_time(hub):
    hub.stop()
    (message,) = hub.open("test/model")
    assert message.startswith("DllamaError: cannot download test/model")
