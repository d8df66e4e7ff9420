"""The model and the prompt may stand anywhere among the flags."""

import shlex

import pytest

from dllama.cli import main
from dllama.errors import UsageError


@pytest.fixture
def parsed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.toml").write_text("model = 'theirs'")

    def parse(line):
        words, seen = shlex.split(line), []
        monkeypatch.setattr(f"dllama.cli.{words[0]}.run", seen.append)
        main.run(words)
        return seen[0]

    return parse


@pytest.mark.parametrize(
    ("line", "model", "words"),
    [
        ("rm -y m", "m", None),
        ("show --json m", "m", None),
        ("show -m=m", "m", None),
        ("show --config c.toml m", "m", None),
        ("inference --net-turbo 0 m --prompt '-a b'", "m", None),
        ("serve --port 1 m --alias a", ["m"], None),
        ("run --seed 1 m a --ignore-eos b", "m", ["a", "b"]),
        ("run a -m m --gpu-index -1 --json '- b'", "m", ["a", "- b"]),
        ("run m --workers w x -- --help", "m", ["--help"]),
        ("run --config c.toml a", "theirs", ["a"]),
        ("run m a --config c.toml", "m", ["a"]),
    ],
)
def test_the_first_word_that_is_no_flags_is_the_model(parsed, line, model, words):
    args = parsed(line)
    assert (args.model, getattr(args, "words", None)) == (model, words)


@pytest.mark.parametrize(
    "line",
    [
        "show m n",
        "show -m m n",
        "run m --heat 1",
        "run m -x",
        "tokenize --tokenizer t --prompt a b",
    ],
)
def test_a_spare_word_is_refused(parsed, line):
    with pytest.raises(UsageError, match="unrecognized arguments"):
        parsed(line)


def test_help_takes_a_command(capsys):
    with pytest.raises(SystemExit):
        main.run(["help", "rm"])
    assert "--converted" in capsys.readouterr().out
