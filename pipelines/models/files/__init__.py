"""Reading and writing model files: safetensors, ONNX and other trainers' checkpoints."""
