"""Writes smollm2.npz: what transformers computes in f32 with SmolLM2-135M-Instruct."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "A lighthouse keeper climbs 214 steps every evening, trims the wick and winds the clockwork "
    "that turns the lens. Ships as far as twenty miles out can see the beam, and each captain "
    "knows the light by its rhythm: two flashes, then eleven seconds of darkness. When fog rolls "
    "in from the sea, the light is of no use, so the keeper"
)

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
ids = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids
positions = [0, 40, ids.shape[1] - 1]
with torch.no_grad():
    logits = model(ids).logits[0, positions]
    greedy = model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
np.savez_compressed(
    Path(__file__).with_name("smollm2.npz"),
    prompt=PROMPT,
    ids=ids[0].numpy(),
    positions=positions,
    logits=logits.numpy(),
    greedy=greedy.numpy(),
)
