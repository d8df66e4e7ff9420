"""Compiles the shaders to the SPIR-V that ships in the package. Needs glslang 16 or later."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent
OUTPUT = SOURCES.parent / "dllama" / "backends" / "vulkan" / "spirv"
MANIFEST_VERSION = 1
# Specialisation cannot remove a capability or change an interface, so these are modules too.
VARIANTS = {
    "matvec_int8": ("matvec.comp", "-DINT8_OPERAND"),
    "map_half": ("pack_half.comp", "-DFORMULA"),
}


def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted([*SOURCES.glob("*.comp"), *SOURCES.glob("*.glsl")], key=lambda p: p.name):
        digest.update(f"{path.name}\n{path.read_text(encoding='utf-8')}".encode())
    return digest.hexdigest()


def value_of(word: str, text: str) -> int:
    """Of a literal, or of a constant that the shader defines."""
    if word.isdecimal() or word in ("true", "false"):
        return int(word) if word.isdecimal() else int(word == "true")
    return value_of(re.findall(rf"\b{word}=(\w+)", text)[0], text)


def interface(text: str) -> dict[str, object]:
    """The names by which the host sets a preprocessed shader's constants, buffers and arguments."""
    text = re.sub(r"\s*([(){};,=])\s*", r"\1", text)
    constants = re.findall(r"constant_id=(\d+)\)const \w+ (\w+)=(\w+)", text)
    buffers = re.findall(r"binding=(\d+)\)([a-z ]*)buffer (\w+)", text)
    arguments = re.findall(r"push_constant\)uniform \w+\{(.*?)\}", text)
    return {
        "constants": {name.lower(): int(number) for number, name, _ in constants},
        "defaults": {name.lower(): value_of(value, text) for _, name, value in constants},
        "buffers": {name.lower(): int(number) for number, _, name in buffers},
        "written": sorted({int(number) for number, use, _ in buffers if "readonly" not in use}),
        "arguments": {name: kind for kind, name in re.findall(r"(\w+) (\w+);", "".join(arguments))},
    }


def compile_shader(glslang: str, name: str, source: str, *flags: str) -> dict[str, object]:
    def run(*options: str) -> str:
        command = [glslang, *flags, *options, source]
        done = subprocess.run(command, cwd=SOURCES, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return done.stdout

    run("--target-env", "vulkan1.1", "-g0", "-o", str(OUTPUT.resolve() / f"{name}.spv"))
    return interface(run("-E"))


def main() -> None:
    glslang = shutil.which(os.environ.get("GLSLANG", "glslang"))
    if not glslang:
        sys.exit("glslang was not found: put version 16 or later on PATH, or name it in GLSLANG")
    modules = {path.stem: (path.name,) for path in SOURCES.glob("*.comp")} | VARIANTS
    shaders = {name: compile_shader(glslang, name, *modules[name]) for name in sorted(modules)}
    for path in OUTPUT.glob("*.spv"):
        if path.stem not in shaders:
            path.unlink()
    manifest = {"version": MANIFEST_VERSION, "sources": source_hash(), "shaders": shaders}
    (OUTPUT / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    main()
