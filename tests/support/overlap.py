"""Counts the gradient bytes that are handed to the network before a backward pass reaches its last kernel."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist


@contextmanager
def traffic(output, first_weight):
    """Around the backward pass from `output`. It yields bytes by ("early" or "late", type)."""
    sent, phase = Counter(), ["early"]
    _maker_of_gradient(output.grad_fn, first_weight).register_prehook(lambda _: phase.append("late"))

    def counting(collective):
        def call(tensor, *arguments, **options):
            sent[phase[-1], tensor.dtype] += tensor.nbytes
            return collective(tensor, *arguments, **options)

        return call

    with mock.patch.multiple(dist, all_reduce=counting(dist.all_reduce), reduce=counting(dist.reduce)):
        yield sent


def early_share(sent):
    return sum(count for (phase, _), count in sent.items() if phase == "early") / sent.total()


def _maker_of_gradient(last, weight):
    waiting, seen = [last], set()
    while True:
        node = waiting.pop()
        inputs = {each for each, _ in node.next_functions if each} - seen
        if any(getattr(each, "variable", None) is weight for each in inputs):
            return node
        seen |= inputs
        waiting += inputs
