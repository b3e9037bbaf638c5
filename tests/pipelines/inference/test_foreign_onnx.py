"""ONNX files as other people export them. The expected embeddings are worked out in NumPy."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

from support.datasets import picture
from svface.pipelines.inference.opening import open_embedder
from svface.pipelines.runtime.errors import InputError

CROPS = np.stack([picture(person, side=112) for person in range(5)])
WEIGHTS = np.random.default_rng(0).normal(0, 0.02, (2, 3, 28, 28)).astype(np.float32)
BIAS = np.float32([3, -2])
MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
CENTRED, IMAGENET = CROPS / 127.5 - 1, (CROPS - MEAN) / STD
FLOAT, NCHW = TensorProto.FLOAT, ("N", 3, 112, 112)


def embeddings(images):
    """What the network below makes of NHWC images."""
    cells = images.reshape(-1, 4, 28, 4, 28, 3)
    return (np.einsum("nyixjc,ocij->noyx", cells, WEIGHTS) + BIAS[:, None, None]).reshape(-1, 32)


def planes(values):
    return np.float32(values).reshape(1, 3, 1, 1)


@pytest.fixture
def write(tmp_path):
    def write(before=(), after=(), *, kind=FLOAT, shape=NCHW, outputs=("rows",), more_inputs=(), **constants):
        """One convolution from `image` to `rows`. `before` leads from `x` to `image`."""
        first = "image" if before else "x"
        layers = [
            node("Conv", [first, "w", "b"], ["map"], strides=[28, 28]),
            node("Flatten", ["map"], ["rows"]),
        ]
        arrays = {"w": WEIGHTS, "b": BIAS, **constants}
        graph = helper.make_graph(
            [*before, *layers, *after],
            "foreign",
            [helper.make_tensor_value_info("x", kind, shape), *more_inputs],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [
                numpy_helper.from_array(
                    np.array(value, np.float32 if isinstance(value, float) else None), name
                )
                for name, value in arrays.items()
            ],
        )
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        onnx.save(model, tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return write


def assert_gives(path, images, atol=1e-3, **options):
    raw = open_embedder(str(path), "cpu", **options).raw(CROPS, flip=False)
    assert raw.dtype == np.float32
    np.testing.assert_allclose(raw, embeddings(images), atol=atol)


def two_steps(first, second, names=("", "")):
    return [
        node(first, ["x", "a"], ["half"], name=names[0]),
        node(second, ["half", "c"], ["image"], name=names[1]),
    ]


MXNET = "_minusscalar0", "_mulscalar0"
BATCH_NORM = [node("BatchNormalization", ["x", "one", "zero", "a", "c"], ["image"])]
BY_CONVOLUTION = [node("Conv", ["x", "a", "c"], ["image"], group=3)]
SCALINGS = {
    "none": ([], {}, CENTRED),
    "MXNet's": (two_steps("Sub", "Mul", MXNET), {"a": 127.5, "c": 1 / 127.5}, CENTRED),
    "under other names": (two_steps("Sub", "Div", ("/Sub", "/Div")), {"a": 127.5, "c": 127.5}, CENTRED),
    "the other way round": (two_steps("Mul", "Add"), {"a": 1 / 127.5, "c": -1.0}, CENTRED),
    "MXNet's names alone": (two_steps("Sub", "Mul", MXNET), {"a": 0.0, "c": 1.0}, CENTRED),
    "per channel": (two_steps("Sub", "Div"), {"a": planes(MEAN), "c": planes(STD)}, IMAGENET),
    "from 0 to 1": (two_steps("Sub", "Div"), {"a": planes(MEAN / 255), "c": planes(STD / 255)}, IMAGENET),
    "back to bytes": (two_steps("Mul", "Sub"), {"a": 255.0, "c": planes(MEAN)}, CROPS - MEAN),
    "a mean alone": (two_steps("Sub", "Mul"), {"a": planes(MEAN), "c": 1.0}, CROPS - MEAN),
    "a division alone": (two_steps("Sub", "Div"), {"a": 0.0, "c": 255.0}, CROPS / 255),
    "from -1 to 1": (two_steps("Add", "Div"), {"a": 1.0, "c": 2.0}, CROPS / 255),
    "BatchNorm": (BATCH_NORM, {"a": MEAN, "c": STD**2, "one": STD / STD, "zero": 0 * STD}, IMAGENET),
    "a convolution": (BY_CONVOLUTION, {"a": (1 / STD).reshape(3, 1, 1, 1), "c": -MEAN / STD}, IMAGENET),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_scaling_is_told_from_what_the_graph_does_and_said(write, name, caplog):
    before, constants, reaching_the_layer = SCALINGS[name]
    assert_gives(write(before, **constants), reaching_the_layer)
    assert "m.onnx does not state its preprocessing. Assuming RGB, (x - " in caplog.text


def test_the_flags_that_the_warning_names_end_it_and_change_nothing(write, caplog):
    file = write([node("Identity", ["x"], ["image"])])
    guessed = open_embedder(file)
    mean, std = re.search(r"give --mean (\S+) --std (\S+) to end this warning", caplog.text).groups()
    caplog.clear()
    assert open_embedder(file, mean=mean, std=std).preprocessing == guessed.preprocessing
    assert "does not state" not in caplog.text


def test_a_quantiser_that_clips_is_not_taken_for_scaling(write):
    steps = [
        node("QuantizeLinear", ["x", "a", "c"], ["q"]),
        node("DequantizeLinear", ["q", "a", "c"], ["image"]),
    ]
    assert_gives(write(steps, a=1 / 127, c=np.int8(0)), CENTRED, atol=0.02)


def test_constants_in_another_file_are_read(write):
    path = write(two_steps("Sub", "Div"), a=planes(MEAN), c=planes(STD))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_gives(path, IMAGENET)


def test_the_user_has_the_last_word_and_gives_numbers_in_rgb_order(write, caplog):
    assert_gives(write(), IMAGENET, mean=MEAN, std=",".join(map(str, STD)))
    assert_gives(write(), IMAGENET[..., ::-1], mean=list(MEAN), std=tuple(STD), bgr=True)
    assert not caplog.text
    assert_gives(write(), (CROPS - 127.5) / 128, std=128)
    assert "it is given RGB, (x - 127.5) / 128" in caplog.text
    with pytest.raises(InputError, match=r"Give 127\.5 and 127\.5"):
        open_embedder(write(), "cpu", mean=0.5, std=0.5)


@pytest.mark.parametrize("options", [{"mean": "1,2"}, {"mean": "nan"}, {"mean": "red"}, {"std": (1, 0, 1)}])
def test_numbers_that_will_not_do_are_refused(write, options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}: .* will not do"):
        open_embedder(write(), "cpu", **options)


def test_a_graph_that_reverses_the_channels_is_pointed_out(write, caplog):
    open_embedder(write(), "cpu")
    assert "may well want --bgr" not in caplog.text
    assert_gives(
        write([node("Gather", ["x", "order"], ["image"], axis=1)], order=[2, 1, 0]), CENTRED, bgr=True
    )
    assert "may well want --bgr" in caplog.text


CAST, TO_PLANES = (
    node("Cast", ["x"], ["image"], to=FLOAT),
    node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2]),
)
NORM, RESHAPE = node("ReduceL2", ["rows"], ["norm"], axes=[1]), node("Reshape", ["rows", "sizes"], ["y"])
LOGITS = {"after": [node("MatMul", ["rows", "head"], ["y"])], "head": np.ones((32, 100), np.float32)}
FORMS = {
    "float16": {"before": [CAST], "kind": TensorProto.FLOAT16},
    "float64": {"before": [CAST], "kind": TensorProto.DOUBLE},
    "NHWC": {"before": [TO_PLANES], "shape": ("N", 112, 112, 3)},
    "any side": {"shape": ("N", 3, "H", "W")},
    "any shape": {"before": [TO_PLANES], "shape": ("N", "H", "W", "C")},
    "batch 1": {"shape": (1, 3, 112, 112)},
    "batch 4": {"shape": (4, 3, 112, 112)},
    "batch 1 inside": {"after": [RESHAPE], "outputs": ["y"], "sizes": [1, -1]},
    "no batch axis": {"after": [RESHAPE], "outputs": ["y"], "sizes": [-1], "shape": (1, 3, 112, 112)},
    "a norm first": {"after": [NORM], "outputs": ["norm", "rows"]},
    "logits first": {**LOGITS, "outputs": ["y", "rows"]},
    "four axes": {"after": [RESHAPE], "outputs": ["y"], "sizes": [-1, 32, 1, 1]},
    "four axes, NHWC": {"after": [RESHAPE], "outputs": ["y"], "sizes": [-1, 1, 1, 32]},
    "float16 output": {"after": [node("Cast", ["rows"], ["y"], to=TensorProto.FLOAT16)], "outputs": ["y"]},
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_input_and_output_gives_the_same(write, name, caplog):
    assert_gives(write(**FORMS[name]), CENTRED, atol=5e-3)
    assert ("Assuming 112 pixels" in caplog.text) == name.startswith("any")
    assert ("Taking rows" in caplog.text) == (name == "logits first")


def test_uint8_gets_the_bytes_themselves(write):
    path = write([CAST], kind=TensorProto.UINT8)
    assert_gives(path, CROPS)
    assert_gives(path, CROPS[..., ::-1], bgr=True)
    with pytest.raises(InputError, match="takes uint8, which cannot be scaled"):
        open_embedder(path, "cpu", mean=127.5)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"before": [CAST], "kind": TensorProto.INT8}, "its input is int8"),
        ({"shape": ("N", 3, 112, 96)}, "96 wide and 112 high"),
        ({"shape": ("N", 1, 112, 112)}, "no batch of three-channel images"),
        ({"more_inputs": [helper.make_tensor_value_info("mask", FLOAT, [1])]}, r"2 inputs \(x, mask\)"),
        ({"outputs": ["map"]}, r"gives no embedding, only map \[2, 2, 4, 4\]"),
        (
            {"shape": ("N", 3, "H", "W"), "after": [RESHAPE], "outputs": ["y"], "sizes": [-1, 999]},
            "fails on 112",
        ),
    ],
)
def test_a_refusal_names_the_true_cause(write, form, cause):
    with pytest.raises(InputError, match=rf"m\.onnx: .*{cause}"):
        open_embedder(write(**form), "cpu")


def test_a_file_that_is_no_model_is_named(tmp_path):
    (tmp_path / "m.onnx").write_text("<html>404</html>")
    with pytest.raises(InputError, match=r"m\.onnx: cannot be opened"):
        open_embedder(tmp_path / "m.onnx", "cpu")


def test_parallel_embeddings_get_one_warning_and_one_person_none(write, caplog):
    path = write(two_steps("Sub", "Div"), a=127.5, c=127.5, b=BIAS / 10)
    for crops in CROPS, CROPS[[0, 0, 0]]:
        open_embedder(path, "cpu")(crops)
    assert "nearly parallel" not in caplog.text
    scaled_twice = open_embedder(path, "cpu", mean=127.5, std=127.5)
    for crop in CROPS:
        scaled_twice([crop])
    assert caplog.text.count("different faces are nearly parallel") == 1


def test_batch_norm_as_mxnet_exported_it(tmp_path):
    layers = [
        node("Conv", ["x", "w", "b"], ["map"], strides=[28, 28]),
        node("BatchNormalization", ["map", "one", "b", "b", "one"], ["same"], spatial=0, epsilon=0.0),
        node("Flatten", ["same"], ["rows"]),
    ]
    arrays = {"w": WEIGHTS, "b": BIAS, "one": np.ones(2, np.float32)}
    ends = [helper.make_tensor_value_info("x", FLOAT, NCHW)], [helper.make_empty_tensor_value_info("rows")]
    graph = helper.make_graph(
        layers, "old", *ends, [numpy_helper.from_array(v, k) for k, v in arrays.items()]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 8)], ir_version=4)
    onnx.save(model, tmp_path / "old.onnx")
    found = open_embedder(tmp_path / "old.onnx", "cpu").raw(CROPS, flip=False)
    np.testing.assert_allclose(found, embeddings(CENTRED), atol=1e-4)
