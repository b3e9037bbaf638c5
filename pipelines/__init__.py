"""What a job does. Everything here works from Python, without the command."""

import os

__version__ = "0.1.0"

# onnxruntime reports to Microsoft unless this is set before it starts. Every module that imports it is below.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
