"""onnxruntime must find its telemetry switched off when it starts. No test lets it start otherwise."""

import os
import subprocess
import sys

import pytest

# A stand-in that reports what the real library would find.
STAND_IN = "import os; print(os.environ.get('ORT_DISABLE_TELEMETRY'), flush=True); os._exit(0)"


@pytest.mark.parametrize(("given", "found"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_has_chosen(tmp_path, given, found):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import svface.pipelines.models.files.session"
    done = subprocess.run([sys.executable, "-c", code], env=others | given, capture_output=True, text=True)
    assert done.stdout.strip() == found
