"""What a release offered, every later one offers. The expectations were read from the releases themselves."""

from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from support.surface import commands, config_keys, parameters
from svface.launcher.cli import app
from svface.launcher.cli.options import detector_config, face_config
from svface.pipelines.detect.training.config import DetectorConfig
from svface.pipelines.recognize.config import FaceConfig

RELEASES = [yaml.safe_load(file.read_text()) for file in sorted(Path(__file__).parent.glob("surface-*.yaml"))]
# The upgrade steps of CHANGELOG.md for modules that are gone.
MOVED = {"svface.pipelines.recognize.recognizer": "svface", "svface.pipelines.recognize.embed": "svface"}


def released(section):
    return [entry for release in RELEASES for entry in release[section].items()]


def released_words(section):
    return {word for release in RELEASES for word in release[section].split()}


def by_kind(listed):
    """The parameters that may be given by position, and those that must be named."""
    at = listed.index("*") if "*" in listed else len(listed)
    return listed[:at], listed[at + 1 :]


@pytest.mark.parametrize(("name", "signature"), released("python"), ids=lambda value: str(value)[-40:])
def test_a_released_call_still_fits(name, signature):
    module, _, attributes = name.partition(":")
    found = reduce(getattr, attributes.split("."), import_module(MOVED.get(module, module)))
    if signature is None:
        assert not callable(found) or isinstance(found, type)  # a property did not become a method
        return
    listed = [part for part in signature.replace(", 0.999", ",0.999").split(", ") if part]
    old_positional, old_named = by_kind(listed)
    positional, named = by_kind([part.replace(", ", ",") for part in parameters(found)])
    assert positional[: len(old_positional)] == old_positional
    assert set(old_named) <= {*positional, *named}
    assert all("=" in added for added in {*positional, *named} - set(listed))


@pytest.mark.parametrize(("command", "words"), released("commands"), ids=lambda value: value[:16])
def test_a_released_command_line_still_parses(command, words):
    now, before = commands(app)[command], words.split()
    assert set(before) <= set(now)
    arguments = [word for word in before if not word.startswith("-")]
    assert [word for word in now if not word.startswith("-")][: len(arguments)] == arguments


@pytest.mark.parametrize(
    ("section", "schema"), [("face_keys", FaceConfig), ("detector_keys", DetectorConfig)]
)
def test_released_config_keys_remain(section, schema):
    assert released_words(section) <= set(config_keys(schema))


def test_released_presets_and_networks_remain():
    for preset in released_words("presets"):
        assert face_config(preset, ["data.train=data"]).data.train
    for preset in released_words("detector_presets"):
        assert detector_config(preset, ["data.train=labels.txt"]).data.train
    for network in released_words("networks"):
        assert face_config("smoke", ["data.train=data", f"model.name={network}"]).model.name == network
