"""Reuse of simulated training examples, since simulating one costs more than a training step on it."""

from collections import deque
from collections.abc import Callable, Iterable

import numpy as np


class ExamplePool[Example]:
    """The latest `size` examples from `simulate`, which is called once in `interval` draws.

    It is called at every draw until the pool is a quarter full.
    """

    def __init__(self, simulate: Callable[[np.random.Generator], Iterable[Example]], size: int, interval: int) -> None:
        self.simulate = simulate
        self.size = size
        self.interval = interval
        self.examples: deque[Example] = deque(maxlen=size)
        self.draw_count = 0

    def draw_examples(self, rng: np.random.Generator, count: int) -> list[Example]:
        if self.draw_count % self.interval == 0 or len(self.examples) < self.size // 4:
            self.examples.extend(self.simulate(rng))
        self.draw_count += 1
        return [self.examples[index] for index in rng.integers(len(self.examples), size=count)]
