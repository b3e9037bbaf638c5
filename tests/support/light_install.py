"""Runs Python as in the light install, where the training libraries cannot be imported."""

import sys

from support.processes import run

ABSENT = (
    "torch deepspeed nvidia triton scipy jinja2 markupsafe matplotlib tensorboard torchvision timm pyarrow "
    "huggingface_hub"
)
PRELUDE = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))\n"


def light_python(code, *arguments):
    return [sys.executable, "-c", PRELUDE + code, *arguments]


def light_svface(folder, *words):
    return run(light_python("from svface.launcher.cli import main; main()", *words), folder)
