"""The names of the files in a run folder."""

LOCK = ".lock"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
CORRUPT_LIST = "broken.txt"
CLASSES = "classes.npz"  # who the classes of the checkpoints are
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
TRACKING = "tracking.json"  # the ids of the run in the trackers of log.to
MODEL_FILE = "model.safetensors"
ONNX_FILE = "model.onnx"
BEST = "best"  # the folder with the model files of the best validation
REPORT = "report.html"
SCORES = "scores/*.scores.json"  # what evaluations found
EARLIER = "earlier"  # the results of a run before each time that it was trained further

MODELS = (MODEL_FILE, ONNX_FILE)
# Patterns of what a finished run has, and of all that a run writes.
_EXPORTS = (*MODELS, f"{ONNX_FILE}.data")
RESULTS = (*_EXPORTS, *(f"{BEST}/{name}" for name in _EXPORTS), REPORT, SCORES)
CONTENTS = (CONFIG, METRICS, CORRUPT_LIST, CLASSES, CHECKPOINTS, TENSORBOARD, TRACKING, *RESULTS)
