"""Trained models as files: safetensors and ONNX."""
