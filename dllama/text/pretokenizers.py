"""How each family cuts text into words before merging bytes, under the names that GGUF uses."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from dllama.errors import UsageError

Json = dict[str, Any]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Pretokenizer:
    pattern: str | None = None  # None: GPT-2's, which the library has built in
    single_digits: bool = False  # digits are set apart before the pattern applies
    nfc: bool = False
    whole_words: bool = False  # a word that is itself a token skips the merges
    adds_bos: bool = False  # for files that do not say

    def pipeline(self) -> Json:
        """These rules as they stand in a tokenizer.json."""
        steps: list[Json] = []
        if self.single_digits:
            steps.append({"type": "Digits", "individual_digits": True})
        if self.pattern:
            split = {"pattern": {"Regex": self.pattern}, "behavior": "Isolated", "invert": False}
            steps.append({"type": "Split", **split})
        options = {"add_prefix_space": False, "trim_offsets": True, "use_regex": not self.pattern}
        steps.append({"type": "ByteLevel", **options})
        return {
            "normalizer": {"type": "NFC"} if self.nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"type": "BPE", "ignore_merges": self.whole_words},
        }


PRETOKENIZERS = {
    "gpt-2": Pretokenizer(),
    "smollm": Pretokenizer(single_digits=True),
    "llama-bpe": Pretokenizer(_words(_THREE_DIGITS), whole_words=True, adds_bos=True),
    "dbrx": Pretokenizer(_words(_THREE_DIGITS)),  # also Phi-4
    "qwen2": Pretokenizer(_words(_DIGIT), nfc=True),
    "tekken": Pretokenizer(_cased_words(_DIGIT), whole_words=True, adds_bos=True),
    "gpt-4o": Pretokenizer(_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?")),  # Phi-4-mini
}
_ALIASES = {
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "smaug-bpe": "dbrx",
    "deepseek-r1-qwen": "qwen2",
    "pixtral": "tekken",
    "phi-2": "gpt-2",
    "starcoder": "smollm",
    "refact": "smollm",
}


def find_pretokenizer(name: str) -> Pretokenizer:
    if found := PRETOKENIZERS.get(_ALIASES.get(name, name)):
        return found
    known = ", ".join(PRETOKENIZERS)
    raise UsageError(f"the pre-tokeniser {name[:40]!r} is not supported (these are: {known})")


def guess_pretokenizer(tokens: Container[str]) -> str:
    """For a file that names none: by the family's special tokens, else by what was merged."""
    if "<|begin_of_text|>" in tokens or "<|start_header_id|>" in tokens:
        return "llama-bpe"
    if "[INST]" in tokens:
        return "tekken"
    if "<repo_name>" in tokens:
        return "smollm"
    if "Ġ1" in tokens:  # only GPT-2's pattern lets a space join a number
        return "gpt-2"
    if "10" in tokens:
        return "gpt-4o" if "Ġit's" in tokens else "dbrx"
    return "qwen2" if "<|im_start|>" in tokens or ".Ċ" in tokens else "gpt-2"


def name_pretokenizer(pre_tokenizer: Json | None) -> str | None:
    """GGUF's name for the pre-tokeniser of a tokenizer.json, if it has one."""
    for name, known in PRETOKENIZERS.items():
        if _cuts(known.pipeline()["pre_tokenizer"]) == _cuts(pre_tokenizer):
            return name
    return None


def steps_of(component: Json | None) -> list[Json]:
    """A component of a tokenizer.json as a flat list, whether or not it is a Sequence."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    members = next(value for value in component.values() if isinstance(value, list))
    return [step for member in members for step in steps_of(member)]


def _cuts(pre_tokenizer: Json | None) -> list[object]:
    """What decides where a pre-tokeniser cuts, without the settings that do not."""
    cuts: list[object] = []
    for step in steps_of(pre_tokenizer):
        if step["type"] == "ByteLevel":
            cuts.append((step.get("add_prefix_space"), step.get("use_regex", True)))
        elif step["type"] == "Split":
            # Isolating the matches and removing the rest are one, as these patterns match all.
            way = (step["behavior"], step["invert"])
            cuts.append((step["pattern"], way in (("Isolated", False), ("Removed", True))))
        else:
            cuts.append(step)
    return cuts
