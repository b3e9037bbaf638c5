"""Model files in and out: safetensors, ONNX and those of other trainers."""
