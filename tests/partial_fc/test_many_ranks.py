"""What one rank's step asks of the host and the network in a large job."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from support.census import BATCH, DIM, count

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def census():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(count, *arguments).result()


@pytest.mark.parametrize(
    ("rows", "rate", "dtype", "most"),
    [
        (11_679, 1.0, torch.bfloat16, 100),
        (11_679, 1.0, torch.float16, 120),
        (257_489, 0.2, torch.bfloat16, 205),
    ],
)
def test_a_step_is_six_collectives_and_as_many_launches_at_any_world_size(census, rows, rate, dtype, most):
    (few, _), (many, collectives) = (census(world_size, rows, rate, dtype) for world_size in (8, 1024))
    assert few == many and few.total() <= most
    # Embeddings, labels, the target's cosine, two maxima, three sums, and the embeddings' gradient.
    assert collectives == [1024 * BATCH * size for size in (4 * DIM, 8, 4, 2 * 4, 3 * 8, 4 * DIM)]


def test_a_further_tile_costs_eight_launches_and_no_collective(census):
    (one, sent), (ten, sent_then) = (census(8, tiles * 32768, 1.0) for tiles in (1, 10))
    assert ten.total() - one.total() == 9 * 8 and sent_then == sent
