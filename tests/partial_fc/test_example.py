import re
from pathlib import Path

from support.processes import free_port, run


def test_the_example_in_the_manual_learns(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "head.md").read_text()
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    done = run(["torchrun", *meeting, "--nproc-per-node", 2, "example.py"], tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.removeprefix("accuracy")) > 0.9
