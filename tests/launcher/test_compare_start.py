"""`compare` is over in under a second, so each import that it does not need shows in its time."""

import json
import sys

from support.models import pooling_model
from support.photos import portraits
from support.processes import run

COMMAND = """
import atexit, sys
unneeded = {"torch", "rich.console", "numpy.ma", "svface.pipelines.data.settings"}
atexit.register(lambda: print("Imported:", sorted(unneeded & sys.modules.keys()), file=sys.stderr))
from svface.launcher.cli import main
main()
"""


def test_compare_imports_only_what_it_needs(tmp_path):
    pooling_model(tmp_path / "m.onnx", side=112)
    portraits(tmp_path / "photos", "a", shots=1)
    words = "compare", "m.onnx", "photos/a/0.jpg", "photos/a/0.jpg", "--json"
    done = run([sys.executable, "-c", COMMAND, *words], tmp_path)
    assert json.loads(done.stdout)["cosine"] > 0.999 and "Imported: []" in done.stderr
