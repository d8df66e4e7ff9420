"""The flags of speculative decoding, which `inference`, `chat` and `serve` share."""

import argparse


def add_speculation_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation (the same text, sooner)").add_argument
    add("--speculate", action="store_true", help="guess ahead by looking in the text so far")
    add("--draft-model", metavar="MODEL", help="guess ahead with a small model of the same family")
