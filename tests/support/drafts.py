"""Hold speculative decoding to plain decoding."""

import numpy as np

import inlay
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.token_tree import TokenTree
from tests.support.language_models import random_tokens
from tests.support.logits import worst_sqnr

DRAFT = 12
PROMPTS = ["Hello", "abc abc abc", "Why?", "1 2 3 4", "x"]
TREE = TokenTree(random_tokens(9, seed=3), [-1, 0, 0, 1, 2, 2, 5, 0, 6])


def answers(folder, *, drafts, on="cpu", **options):
    with inlay.Session(folder, on=on, drafts=drafts) as session:
        generations = [session.complete(prompt, **options) for prompt in PROMPTS]
        return [("".join(each), each.tokens, each.stop_reason) for each in generations]


def path_to(node):
    return [] if node < 0 else [*path_to(TREE.parents[node]), node]


def assert_a_tree_is_its_paths(model, least_db):
    """With no least figure, they must be equal."""
    prompt = random_tokens(13)
    sequence = TokenSequence(model)
    list(sequence.prefill(prompt))
    checked = sequence.check(TREE)
    for leaf in (3, 4, 7, 8):
        drafted = [sequence.accept(checked, node) for node in path_to(leaf)] + [sequence.decode(7)]
        sequence.rewind(len(prompt))
        decoded = [sequence.decode(TREE.tokens[node]) for node in path_to(leaf)] + [sequence.decode(7)]
        sequence.rewind(len(prompt))
        if least_db:
            assert worst_sqnr(np.concatenate(drafted), np.concatenate(decoded)) > least_db
        else:
            np.testing.assert_array_equal(drafted, decoded)
