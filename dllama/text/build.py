"""The ways to get a tokenizer."""

from pathlib import Path

from dllama.errors import UsageError
from dllama.text import hugging_face
from dllama.text.encoders import BytePairs, SentencePieces
from dllama.text.pretokenizers import find_pretokenizer
from dllama.text.tokenizer import Tokenizer
from dllama.text.vocabulary import Vocabulary

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
)


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """Cheap: the libraries are loaded by the first text to encode."""
    if vocabulary.model == "gpt2":
        pipeline = find_pretokenizer(vocabulary.pre or "gpt-2").pipeline()
        return Tokenizer(vocabulary, BytePairs(vocabulary, pipeline, vocabulary.merges or None))
    # Phi-3's turn markers swallow the white space after them, which only tokenizer.json records.
    control = vocabulary.control
    is_phi3 = {"<|placeholder1|>", "<|end|>"} <= control.keys()
    strips = {i for text, i in control.items() if text not in ("<unk>", "<s>", "<|endoftext|>")}
    return Tokenizer(vocabulary, SentencePieces(vocabulary), strips_right=strips if is_phi3 else ())


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() or (folder / "tokenizer.model").is_file()


def folder_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer of a Hugging Face folder."""
    if (folder / "tokenizer.json").is_file():
        return hugging_face.read_tokenizer_json(folder)
    if (folder / "tokenizer.model").is_file():
        return hugging_face.read_tokenizer_model(folder)
    raise UsageError(f"{folder} has neither a tokenizer.json nor a tokenizer.model")


def folder_vocabulary(folder: Path) -> Vocabulary:
    """A folder's tokenizer in the form that GGUF and .t files store."""
    return hugging_face.storable(folder_tokenizer(folder).vocabulary, folder)


def folder_tokenizer_size(folder: Path) -> int:
    if (folder / "tokenizer.json").is_file():
        return hugging_face.count_tokens(folder / "tokenizer.json")
    return folder_tokenizer(folder).size
