import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from svface.pipelines.recognize.config import FaceConfig
from svface.pipelines.runtime.config import dotted, fields, load_config, presets
from svface.pipelines.runtime.errors import InputError

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[3]
KEYS = [key for key, _ in fields(FaceConfig)]
PLAIN = "out: /run\ndata:\n  train: /faces\ntrain:\n  lr: 0.0001\n  batch: 10\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(*overrides, text=PLAIN):
        path = tmp_path_factory.mktemp("config") / "my.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(FaceConfig, path, overrides)

    return load


@pytest.mark.parametrize("name", presets())
def test_every_preset_needs_only_its_data_and_folder(name):
    load_config(FaceConfig, name, ["data.train=faces", "out=run"])


def test_overrides_beat_the_file_and_the_last_one_wins(load):
    config = load(
        "train.lr=0.5", "train.lr=0.25", "loss={t: 1.1, margin: ArcFace}", "data.val=[a.bin, 'b, c.bin']"
    )
    assert (config.train.lr, config.train.batch, config.train.momentum) == (0.25, 10, 0.9)
    assert (config.loss.t, config.loss.margin) == (1.1, "arc")
    assert config.data.val == [Path.cwd() / "a.bin", Path.cwd() / "b, c.bin"]


@pytest.mark.parametrize("name", ["010", "no", "a b", "a=b", "$HOME", "it's #1", "a: b", "1e3", "é"])
def test_an_override_stays_the_text_that_was_typed(load, name):
    config = load(f"out={name}", f"data.exclude={name}")
    assert (config.out, config.data.exclude) == (Path.cwd() / name, [name])


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace("0.0001", "1e-4"),  # text to YAML 1.1
        PLAIN.replace("10\n", "010\n"),  # 8 to YAML 1.1
        PLAIN.replace("10\n", "1_0\n"),
        PLAIN.replace("10\n", "'10'  # a comment\n"),
        PLAIN.replace("/faces", "\n    - /faces"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n{PLAIN}loss:\nhead:\n  # sample_rate: 0.1\n  workspace_mb: null\n...\n",
        "out: /run\ndata.train: /faces\ntrain.lr: .0001\ntrain: {batch: 10, optimizer: SGD}",
        '{"out": "/run", "data": {"train": ["/faces"]}, "train": {"lr": 1e-4, "batch": 10}}',
    ],
)
def test_yaml_as_people_type_it(load, text):
    assert load(text=text) == FaceConfig(
        out="/run", data={"train": "/faces"}, train={"lr": 1e-4, "batch": 10}
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learning_rate=1", "Set train.lr."),
        ("train_lr=1", "Did you mean train.lr?"),
        ("trian.epocs=1", "Did you mean train.epochs?"),
        ("train.batch_size=128", "Set train.batch, which is the batch of all GPUs"),
        ("log.wandb=true", "Set log.to=wandb"),
        ("train.num_gpus=8", "--nproc"),
        ("log.colour=1", "The section log has every, validate_every"),
        ("banana.split=1", "A config has out, seed, train,"),
        ("lr=1", "Did you mean train.lr?"),
        ("--train.lr=1", "Did you mean train.lr?"),
        ("train.sample_rate=1", "Did you mean head.sample_rate?"),
        ("batch_size=128", "Set train.batch, which is the batch of all GPUs"),
        ("num_classes=93431", "counted from the data"),
        ("wandb_resume=1", "Set log.to=wandb"),
        ("loss=arc", "loss: is a section"),
        ("train.lr", "Write key=value"),
        ("train.lr=fast", "train.lr: 'fast' will not do"),
        ("train.lr=nan", "train.lr: 'nan' will not do"),
        ("train.lr=0,1", "train.lr: '0,1' will not do"),
        ("train.batch=", "train.batch: an empty value"),
        ("train.warmup=2.5", "a whole number of steps"),
        ("train.schedule=step", "train.milestones go together"),
        ("model.name=resnet50", "Did you mean r50?"),
        ("data.val=[a/x.bin,b/x.bin]", "two files have the same"),
        ("data.val=[a", "is not valid YAML"),
    ],
)
def test_a_bad_override_is_explained(load, override, message):
    with pytest.raises(InputError) as caught:
        load(override)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            PLAIN + "  epoch: 3\n",
            "my.yaml, line 7: train.epoch: is not a config key. Did you mean train.epochs?",
        ),
        (PLAIN + "  zero: 3\n", "my.yaml, line 7: train.zero: '3' will not do"),
        (PLAIN + "train.lr: 1\n", "line 7: train.lr is set twice"),
        (PLAIN.replace("  lr", "\tlr"), "line 5: is not valid YAML"),
        (PLAIN + "a: &a [1]\nb: *a\n", "alias"),
        ("out: /run", "data.train: is not set"),
        ("config.lr = 0.1", "is not a config"),
        (PLAIN.replace("out: ", "out:\xa0"), "no-break space"),
        (PLAIN.replace("  lr", "  \xa0lr").replace("  batch", "  \xa0batch"), "no-break space"),
        ("[" * 5000, "nested more than"),
        (b"out: caf\xe9", "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_explained(load, text, message):
    with pytest.raises(InputError) as caught:
        load(text=text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "unused"),
    [
        (["loss.margin=combined", "loss.m=0.5", "loss.m3=0.2"], ["loss.m"]),
        (["loss.margin=arc", "loss.m=0.5", "loss.m3=0.2", "loss.gamma=1"], ["loss.m3", "loss.gamma"]),
        (["loss.mining=hard", "loss.keep=0.5"], []),
    ],
)
def test_keys_of_another_loss_are_noticed(load, overrides, unused):
    assert load(*overrides).loss.unused() == unused


def test_paths_start_from_home_or_from_the_current_folder(load, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.chdir(tmp_path)
    config = load(text="out: runs/a\ndata:\n  train: ~/faces\n  stage: ~\ntrain:\n  steps: 100_000")
    assert (config.out, config.data.train) == (tmp_path / "runs/a", [Path("/home/ada/faces")])
    assert (config.data.stage, config.train.steps) == (None, 100_000)


def test_texts_and_paths_give_one_config(tmp_path):
    (file := tmp_path / "my.yaml").write_text(PLAIN)
    (entry,) = os.scandir(tmp_path)
    expected = FaceConfig(out="/other", data={"train": "/faces"}, train={"lr": 1e-4, "batch": 10})
    for source in file, str(file), entry:
        for overrides in (
            ["out=/other"],
            "out=/other",
            {"out": Path("/other")},
            {"out": "/other", "train": {"batch": 10}},
        ):
            assert load_config(FaceConfig, source, overrides) == expected
    with pytest.raises(InputError, match=r"Did you mean train\.lr"):
        load_config(FaceConfig, file, {"lr": 0.1})


def test_a_config_of_arcface_torchs_is_not_run(tmp_path):
    (tmp_path / "r50.py").write_text("from easydict import EasyDict\nconfig = EasyDict()\nconfig.lr = 0.1\n")
    for name in "r50.py", "r50":
        with pytest.raises(InputError, match=f"{name}: is Python.*from-arcface-torch"):
            load_config(FaceConfig, tmp_path / name)


def test_a_missing_file_lists_the_presets():
    with pytest.raises(InputError, match=r"smok: is not a preset .* smoke"):
        load_config(FaceConfig, "smok")


@given(st.sampled_from([key for key in KEYS if len(key.rsplit(".")[-1]) > 3]), st.integers(0, 40))
def test_a_doubled_letter_gets_its_key_back(load, key, at):
    at %= len(key)
    with pytest.raises(InputError, match=f"Did you mean {key}"):
        load(f"{key[:at]}{key[at]}{key[at:]}=1")


@given(st.sampled_from(KEYS), st.text("01.-e[]{},:'\" a~\n", max_size=6))
def test_any_value_is_explained_or_survives_being_saved(load, key, value):
    try:
        config = load(f"{key}={value}")
    except InputError:
        return
    assert load(text=yaml.safe_dump(config.model_dump(mode="json"))) == config


def test_the_manual_lists_every_key_as_the_schema_has_it():
    script = subprocess.run(
        [sys.executable, "-P", ROOT / "scripts" / "config-docs"], capture_output=True, check=True
    )
    assert (ROOT / "docs" / "configuration.md").read_bytes() == script.stdout, "scripts/config-docs renews it"
    every_key = dotted(FaceConfig(out="run", data={"train": "faces"}).model_dump())
    assert all(f"| `{key}` |".encode() in script.stdout for key in every_key)


def test_a_tilde_before_no_users_name_is_part_of_the_name(load):
    assert load("out=~no-such-user/run").out.parts[-2:] == ("~no-such-user", "run")


@pytest.mark.parametrize(("preset", "network"), [("paper", "attention56"), ("paper-irse", "attention_irse")])
def test_the_papers_recipe(preset, network):
    config = load_config(FaceConfig, preset, ["data.train=faces"])
    model, loss, train = config.model, config.loss, config.train
    assert (model.name, model.dim, model.side, model.mean, model.std) == (network, 512, 120, 127.5, 128)
    assert (loss.margin, loss.m, loss.scale, loss.t, loss.t_ramp, loss.fixed) == (
        "am",
        None,
        30,
        1.2,
        0,
        False,
    )
    assert (train.batch, train.steps, train.momentum, train.weight_decay) == (128, 240_000, 0.9, 5e-4)
    rates = [train.learning_rate(step, 240_000) for step in (99, 99_999, 100_000, 160_000, 220_000, 239_999)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 1e-3, 1e-4, 1e-4])
