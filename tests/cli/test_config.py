"""Configs and texts as people write them, and `keygen` when the disk fails it."""

import argparse
import errno
import importlib
import os
from pathlib import Path

import pytest

from dllama.cli import main
from dllama.cli.config import config_flags
from dllama.cli.perplexity import first_tokens
from dllama.errors import DllamaError, UsageError
from dllama.library.open import open_tokenizer
from dllama.text.files import read_starts, read_text
from support.paths import FIXTURES

LLAMA = FIXTURES / "llama" / "hf"


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes a config in a folder that is not the current one."""
    (tmp_path / "configs").mkdir()
    monkeypatch.chdir(tmp_path)

    def write(text):
        Path("configs/run.toml").write_text(text)
        return "configs/run.toml"

    return write


def flags_of(command, path, *given):
    parser = argparse.ArgumentParser(f"dllama {command}")
    importlib.import_module(f"dllama.cli.{command}").add_arguments(parser)
    return config_flags(path, parser, given)


@pytest.mark.parametrize(
    ("command", "line", "given"),
    [
        ("inference", "prompt = 'a'", "--prompt-file=b"),
        ("inference", "prompt_file = 'a'", "--prompt"),
        ("perplexity", "prompt = 'a'", "--file"),
        ("perplexity", "file = 'a'", "--prompt"),
        ("bench", "model = 'a'", "--shape"),
        ("bench", "shape = '1b'", "--model"),
        ("chat", "accelerator = '1/3'", "--gpu-layers"),
        ("worker", "gpu-layers = 3", "--cpu-moe"),
        ("worker", "cpu-moe = true", "--accelerator"),
    ],
)
def test_the_command_line_replaces_a_rival_flag(config, command, line, given):
    assert flags_of(command, config(line), "--json")
    assert not flags_of(command, config(line), given)


def test_a_section_is_for_its_command_alone(config):
    path = config("port = 1\naccelerator = 1\n[serve]\nport = 2\n[Worker]\ngpu-layers = 3")
    assert flags_of("serve", path) == ["--accelerator=1", "--port=2"]
    assert flags_of("ps", path) == ["--port=2"]
    assert flags_of("worker", path) == ["--port=1", "--gpu-layers=3"]
    with pytest.raises(UsageError, match="names no command"):
        flags_of("serve", config("[server]\nport = 2"))


def test_a_prompt_on_the_command_line_wins(config, capsys):
    path = config(f"model = '{LLAMA}'\nprompt-file = 'absent.txt'")
    main.run(["tokenize", "--config", path, "--prompt", "a"])
    assert capsys.readouterr().out == "379 64\n"


def test_a_repeatable_flag_takes_a_list_or_yields_to_the_command_line(config):
    parser = argparse.ArgumentParser()
    for flag in ("--model", "--alias"):
        parser.add_argument(flag, action="append")
    path = config("model = ['run.toml', 'owner/name']\nalias = 'a'")
    assert config_flags(path, parser) == [f"--model={path}", "--model=owner/name", "--alias=a"]
    assert config_flags(path, parser, ["--model", "b"]) == []
    with pytest.raises(UsageError, match="model takes one name"):
        flags_of("chat", config("model = ['a', 'b']"))


def test_new_files_are_written_beside_the_config(config):
    Path("a.key").write_text("another key")
    path = config(f"model = '{LLAMA}'\noutput = 'a.gguf'\nkey-file = 'a.key'")
    for command in ("convert", "keygen"):
        main.run([command, "--config", path])
    assert {file.name for file in Path("configs").iterdir()} == {"run.toml", "a.gguf", "a.key"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("key-file = 'absent'", "--key-file=configs/absent"),
        ("prompt-file = 'here.txt'", "--prompt-file=here.txt"),
        ("prompt-file = '-'", "--prompt-file=-"),
        ("prompt-file = '~draft.txt'", "--prompt-file=configs/~draft.txt"),
        ("model = 'owner/name:Q4_0'", "--model=owner/name:Q4_0"),
        (r"model = 'C:\Users\me\m.gguf'", r"--model=C:\Users\me\m.gguf"),
        (r'prompt = "a\tb"', "--prompt=a\tb"),
    ],
)
def test_where_a_name_points(config, line, expected):
    Path("here.txt").touch()
    assert flags_of("inference", config(line)) == [expected]


@pytest.mark.parametrize(
    "line",
    [
        r'model = "C:\Users\me\m.gguf"',
        r'model = "D:\models\m.gguf"',
        r'model = "models\tiny"',
        r'key-file = "keys\new.key"',
        'model = "D:\\"',
    ],
)
@pytest.mark.parametrize("end", ["", "\nseed = 1\n"])
def test_backslashes_are_blamed(config, line, end):
    with pytest.raises(UsageError, match=r"run\.toml.*backslash.*single quotes"):
        flags_of("inference", config(f"version = 1\n{line}{end}"))


def test_other_mistakes_are_not_blamed_on_them(config):
    with pytest.raises(UsageError, match=r"line 2, column \d+\)$"):
        flags_of("inference", config('prompt = "a\\n"\nseed = one'))
    with pytest.raises(UsageError, match="cannot name another"):
        flags_of("inference", config("config = 'other.toml'"))


def test_a_name_that_begins_with_a_tilde_is_read(config):
    Path("~draft.txt").write_text("text")
    assert read_text("~draft.txt") == "text"


@pytest.mark.parametrize("limit", [0, 1, 7, 100, 5000])
def test_a_limit_gives_the_tokens_of_the_whole_text(limit, tmp_path):
    tokenizer, text = open_tokenizer(str(LLAMA)), "The capital  of France\nis Paris. naïve " * 40
    (tmp_path / "a").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    tokens = first_tokens(tokenizer, read_starts(tmp_path / "a", 2), limit)
    assert tokens == tokenizer.encode(text, special=False)[:limit]


def test_perplexity_reads_only_what_its_limit_needs(tmp_path, capsys):
    (tmp_path / "a").write_bytes(b"The capital of France. " * 10_000 + b"\xff is not UTF-8")
    command = ["perplexity", "--model", str(LLAMA), "--file", str(tmp_path / "a")]
    main.run([*command, "--limit", "32", "--accelerator", "0", "--nthreads", "1"])
    assert "over 31 tokens" in capsys.readouterr().out
    with pytest.raises(UsageError, match="not UTF-8"):
        main.run(command)


def test_keygen_on_a_full_disk_names_the_path_and_leaves_no_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = ["keygen", "--key-file", str(tmp_path / "a.key")]
    with monkeypatch.context() as patch, pytest.raises(DllamaError, match=r"a\.key: No space"):
        patch.setattr(os, "fsync", full)
        main.run(command)
    assert not [*tmp_path.iterdir()]
    main.run(command)
    with pytest.raises(UsageError, match="exists"):
        main.run(command)
    assert (tmp_path / "a.key").read_text().startswith("dllama-key")


def test_an_adapter_goes_with_its_model(config, capsys):
    adapter = "lora = 'x'\nlora-scale = 2\n"
    path = config(f"model = 'a'\n{adapter}[embed]\nmodel = 'b'")
    assert flags_of("chat", path) == ["--model=a", "--lora=x", "--lora-scale=2"]
    assert flags_of("embed", path) == ["--model=b"]
    assert flags_of("chat", path, "--lora=y") == ["--model=a", "--lora-scale=2"]
    assert not flags_of("chat", path, "--model=b", "--lora=y") and not capsys.readouterr().err
    for command, flag in (("chat", "--model"), ("bench", "--shape")):
        assert not flags_of(command, path, flag) and "is left out" in capsys.readouterr().err
    assert flags_of("chat", config(adapter), "--model") == ["--lora=x", "--lora-scale=2"]
