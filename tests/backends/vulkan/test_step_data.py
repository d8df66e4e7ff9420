from types import SimpleNamespace

import numpy as np

from dllama.graph.ops import Rope
from support.graphs import make_step, pools
from support.variants_vulkan import backend_module

step_data = backend_module("step_data")


def test_the_next_token_leaves_the_words_that_a_whole_write_would():
    rope, kept = Rope((1.0, 0.1)), dict(enumerate(pools(0)))
    layout = step_data.StepLayout(1, 16, [rope], kept)
    assert layout.paged and layout.slotted
    words = np.zeros((2, 4 * layout.words), np.uint8)
    whole, partial = (
        step_data.StepWriter(
            layout, SimpleNamespace(mapped=lambda own=own: own), {rope: step_data.Turns(rope)}
        )
        for own in words
    )
    for turn, (sequence, position) in enumerate([(0, 5), (1, 0), (0, 6), (2, 130), (1, 1)]):
        step = make_step({sequence: (position, 1)}, [0], temperature=1 + turn)
        pages = position // 64 + 1
        whole.write(step, position, pages, None)
        if turn:
            partial.write_next_token(step, position)
        else:
            partial.write(step, position, pages, None)
        assert np.array_equal(*words)
