import numpy as np
import pytest

from svface.pipelines.runtime.blocks import BlockFolder
from svface.pipelines.runtime.job import Job

pytestmark = pytest.mark.quick


def test_only_a_new_block_counts_as_progress_for_requeueing(tmp_path, monkeypatch):
    monkeypatch.setenv("SVFACE_JOB_NOTES", str(tmp_path))
    for is_new in True, False:
        BlockFolder(tmp_path / "work", Job()).table("rows", "Rows", [3, 4], np.arange)
        assert (tmp_path / "progress").exists() == is_new
        (tmp_path / "progress").unlink(missing_ok=True)
