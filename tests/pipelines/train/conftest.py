import pytest

from support.datasets import recordio_set
from support.models import pairs_bin


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """41 people, who split evenly over neither two ranks nor three. An epoch ends inside a batch."""
    return recordio_set(tmp_path_factory.mktemp("faces"), people=41, shots=2, side=16)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    pairs_bin(path := tmp_path_factory.mktemp("pairs") / "dev.bin")
    return path
