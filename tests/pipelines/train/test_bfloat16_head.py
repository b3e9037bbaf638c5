"""Runs whose head is stored in bfloat16: resuming, resharding, and changing the type."""

import pytest
import torch

from support.training import Load, Run, assert_identical, configured, run_all, tensors

NARROW, WIDE = "head.state_dtype=bfloat16", "head.state_dtype=float32"


def head_tables(state):
    return {name: value for name, value in state.items() if name.startswith("rows/") and value.dim() == 2}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_it_resumes_bit_for_bit_and_loads_on_other_ranks_and_into_either_type(faces, tmp_path, optimizer):
    def config(name, state_dtype):
        settings = "train.steps=6", "head.sample_rate=0.3", f"train.optimizer={optimizer}", state_dtype
        return configured(faces, tmp_path / name, *settings)

    whole, parted = config("whole", NARROW), config("parted", NARROW)
    *_, on_two, widened = run_all(
        2, Run(whole), Run(parted, stop_at=3), Run(parted), Load(whole), Load(config("whole", WIDE))
    )
    assert_identical(parted.out, whole.out)
    assert {table.dtype for table in head_tables(tensors(whole.out)).values()} == {torch.bfloat16}

    on_three, _, narrowed, again_wide = run_all(
        3,
        Load(whole),
        Run(config("changed", WIDE), stop_at=2),
        Run(config("changed", NARROW), stop_at=2),
        Run(config("changed", WIDE)),
    )
    expected = head_tables(on_two.value)
    torch.testing.assert_close(head_tables(on_three.value), expected, rtol=0, atol=0)
    # In float32 the rows that lagged catch up without being rounded.
    torch.testing.assert_close(head_tables(widened.value), expected, rtol=2**-7, atol=0, check_dtype=False)
    assert "from step 2" in narrowed.log and "from step 4" in again_wide.log
    saved_as = [tensors(tmp_path / "changed", step)["rows/weight"].dtype for step in (2, 4, 6)]
    assert saved_as == [torch.float32, torch.bfloat16, torch.float32]
