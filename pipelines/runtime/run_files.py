"""The names of the files in a run folder."""

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
CORRUPT_LIST = "broken.txt"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
TRACKING = "tracking.json"  # the ids of the run in the trackers of log.to
MODEL_FILE = "model.safetensors"
ONNX_FILE = "model.onnx"
REPORT = "report.html"
SCORES = "scores/*.scores.json"  # what evaluations found

MODELS = (MODEL_FILE, ONNX_FILE)
RESULTS = (*MODELS, REPORT)
CONTENTS = (CONFIG, METRICS, CORRUPT_LIST, CHECKPOINTS, TENSORBOARD, *RESULTS)
