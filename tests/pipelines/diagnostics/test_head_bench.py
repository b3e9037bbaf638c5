import pytest
import torch

import partial_fc
from svface.pipelines.diagnostics.bench import baselines
from svface.pipelines.diagnostics.bench.head import Case, bench_head
from svface.pipelines.runtime.errors import InputError


@pytest.mark.parametrize("rate", [1.0, 0.3, 0.01])
@pytest.mark.quick
def test_the_baseline_is_the_reference_formula(rate):
    torch.manual_seed(0)
    head = baselines.Published(101, 9, rate, torch.float32)
    embeddings, labels = torch.randn(12, 9), torch.randint(101, (12,))
    loss = head(embeddings, labels)
    sampled = head.sampled if rate < 1 else None
    spec = partial_fc.Loss(partial_fc.AM(0.35), scale=30.0)
    expected = partial_fc.reference.loss(embeddings, head.weight, labels, spec, sampled=sampled)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, head.weight) for value in (loss, expected)))
    assert sampled is None or len(sampled) == max(int(rate * 101), len(set(labels.tolist())))


@pytest.mark.parametrize(
    ("case", "flag"), [(Case(100, sample_rate=0), "--sample-rate"), (Case(100, batch=7, ranks=2), "--batch")]
)
def test_impossible_cases_name_their_flag(case, flag):
    with pytest.raises(InputError, match=flag):
        bench_head(case)


def test_a_peer_must_be_a_checkout(tmp_path):
    with pytest.raises(InputError, match=r"partial_fc_v2\.py"):
        bench_head(Case(100), peer=tmp_path)
