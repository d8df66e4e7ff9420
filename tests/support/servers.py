"""Real `dllama serve` processes for tests, on loopback at any free port."""

import json
import re
import subprocess
import time
import warnings
from contextlib import closing, contextmanager
from functools import cached_property
from http.client import HTTPConnection

import ollama
from openai import OpenAI

from support.real_model import NAME, real_model_folder
from support.tiny_models import TinyModel
from support.workers import DLLAMA

CHAT = "/v1/chat/completions"
CONTEXT = 1024  # of the servers of real models
_DEADLINE_SECONDS = 120


class Server:
    def __init__(self, *flags, key=None, **settings):
        command = [*DLLAMA, "serve", "--json", "--port", 0, "--nthreads", 1, "--accelerator", 0]
        words = [str(word) for word in (*command, *flags, *(["--api-key", key] if key else []))]
        self.process = subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **settings)
        self.key = key

    @cached_property
    def url(self):
        line = self.process.stdout.readline()
        assert line, f"the server exited with status {self.process.wait()}"
        return json.loads(line)["url"]

    @cached_property
    def client(self):
        return OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    @cached_property
    def ollama(self):
        return ollama.Client(self.url, headers={"Authorization": f"Bearer {self.key}"})

    def chat(self, messages, **settings):
        """Greedy and short, unless the settings differ."""
        defaults = {"model": "any", "temperature": 0, "max_tokens": 12}
        messages = [user(messages)] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(messages=messages, **defaults | settings)

    def complete(self, prompt, **settings):
        defaults = {"model": "any", "temperature": 0}
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(prompt=prompt, **defaults | settings)

    @contextmanager
    def sent(self, path, body=None, headers=None, method=None):
        """A request whose response has not been read. Leaving the block disconnects."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        address = self.url.removeprefix("http://")
        with closing(HTTPConnection(address, timeout=_DEADLINE_SECONDS)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            yield connection

    def call(self, *request, **settings):
        """The response, with its body as `text`."""
        with self.sent(*request, **settings) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def answer(self, path, body=None):
        """The JSON of a request that succeeds."""
        response = self.call(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def metric(self, name):
        found = re.search(rf"^dllama_{re.escape(name)} (.+)$", self.call("/metrics").text, re.M)
        return float(found[1]) if found else 0

    def load(self):
        """The replies that run, and those that wait."""
        picture = json.loads(self.call("/page/cluster").text)
        return picture["running"], picture["waiting"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def real_server(*flags, **settings):
    real_model_folder()
    return Server("--model", NAME, *flags, **settings)


def tiny_server(*flags, name="llama", **settings):
    """In f32, where batching and splitting change no token."""
    model = TinyModel(name)
    exact = [
        w for key, value in model.options.items() for w in ("--" + key.replace("_", "-"), value)
    ]
    return Server("--model", model.path, *exact, *flags, **settings)


def user(content):
    return {"role": "user", "content": content}


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def eventually(condition):
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
