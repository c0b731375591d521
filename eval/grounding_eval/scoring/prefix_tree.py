"""Merges token sequences into prefix trees, so that what they share is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

Tokens = tuple[int, ...]


@dataclass
class Tree:
    """Nodes in depth-first order. A node's depth is its position in every sequence that passes through it."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    paths: dict[Tokens, list[int]] = field(default_factory=dict)  # each sequence's nodes

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_chain(self) -> bool:
        return self.depths[-1] == len(self) - 1

    def add(self, sequence: Tokens, shared_path: list[int]) -> None:
        new = range(len(shared_path), len(sequence))
        self.paths[sequence] = shared_path + list(range(len(self), len(self) + len(new)))
        self.tokens += sequence[new.start :]
        self.depths += new

    def visibility(self, size: int) -> np.ndarray:
        """[size, size]: whether the row's node may attend to the column's. Padding sees only itself."""
        ends = np.arange(1, size + 1)  # one past each node's last descendant
        for path in self.paths.values():
            ends[path] = np.maximum(ends[path], path[-1] + 1)
        nodes = np.arange(size)
        return (nodes <= nodes[:, None]) & (nodes[:, None] < ends)


def shared_length(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))


def grow_trees(sequences: Sequence[Tokens], usual_size: int, largest_size: int) -> Iterator[Tree]:
    """Sorted, each sequence shares most with the one before it. A tree takes them until it is full."""
    tree, previous = Tree(), Tokens()
    for sequence in sorted(set(sequences)):
        shared = shared_length(previous, sequence)
        size = len(tree) + len(sequence) - shared
        # A long shared context is worth a larger tree: starting anew would compute it again.
        if tree and size > min(largest_size, usual_size + 8 * shared, max(2 * usual_size, 2 * shared)):
            yield tree
            tree, shared = Tree(), 0
        tree.add(sequence, tree.paths[previous][:shared] if shared else [])
        previous = sequence
    if tree:
        yield tree
