"""The default decoder: DALI, on the GPU where the job has one."""

from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.tensors import TensorCPU, TensorListCPU

from ..photos.images import CorruptImage
from .augment import GREY, Transform
from .degrade import black_bars
from .reader import Files, Form, Prepared


class DaliDecoder:
    form = Form.FILES

    def __init__(self, transform: Transform, device: torch.device, threads: int) -> None:
        self.transform, self.threads = transform, threads
        self._gpu = None
        if device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
        self._pipelines: dict[bool, Any] = {}

    def decode(self, batch: Prepared) -> Any:
        """Decode and augment a batch. If DALI fails, raise `CorruptImage`, which cannot name the file."""
        files, draws = batch.images, batch.draws
        assert isinstance(files, Files)
        augment, side = self.transform.augment, self.transform.side
        # DALI charges for a resize to the same size.
        resizes = augment.crop < 1 or files.sizes != {(side, side)}
        # Each sample is a view of all the files, which the graph cuts up. A list would cost Python for each.
        views = TensorListCPU.broadcast(TensorCPU(files.data), len(batch.labels))  # type: ignore[attr-defined]
        inputs = {
            "first_byte": files.edges[:-1],
            "end_byte": files.edges[1:],
            "flip": draws.flip,
        }
        if augment.crop < 1:
            inputs |= {"start": draws.window[:, :2].copy(), "end": draws.window[:, 2:].copy()}
        inputs |= _degradation_inputs(self.transform, draws.degradation)
        if augment.changes_colour:
            inputs |= {"colour": draws.colour}
        if augment.erase:
            inputs |= {"anchor": draws.erased[:, :2].copy(), "shape": draws.erased[:, 2:].copy()}
        # DALI would examine an array in Python, and takes its own type as it is.
        fed = {"files": views} | {name: TensorListCPU(values) for name, values in inputs.items()}
        if resizes not in self._pipelines:
            self._pipelines[resizes] = self.graph(len(batch.labels), list(fed), resizes)
            self._pipelines[resizes].build()
        try:
            # Given no stream, `run` returns when the images are complete, so any stream may read them.
            (images,) = self._pipelines[resizes].run(**fed)
        except (RuntimeError, ValueError, IndexError) as error:
            del self._pipelines[resizes]  # DALI declares it invalid
            raise CorruptImage(f"DALI failed: {error}") from error
        return images.as_tensor()

    def hand_over(self, images: Any) -> torch.Tensor:
        """Return the images as an NCHW tensor, with no copy, as DALI's own PyTorch plugin does.

        The dynamic executor gives its outputs away, and frees them only after the device has caught up.
        """
        return torch.from_dlpack(images).permute(0, 3, 1, 2)

    def graph(self, batch: int, input_names: list[str], resizes: bool) -> Any:
        """Return the pipeline, not yet built. Up to here no GPU is needed."""
        transform = self.transform
        pipeline = Pipeline(batch, self.threads, self._gpu, prefetch_queue_depth=1, exec_dynamic=True)
        with pipeline:
            given = {name: fn.external_source(name=name, no_copy=name == "files") for name in input_names}
            images = fn.decoders.image(
                given["files"][given["first_byte"] : given["end_byte"]],
                device="cpu" if self._gpu is None else "mixed",
                output_type=types.RGB,
                jpeg_fancy_upsampling=True,  # on a GPU, treat chroma as the CPU decoders do
            )
            if resizes:
                window = {}
                if "start" in given:
                    window = {"roi_start": given["start"], "roi_end": given["end"], "roi_relative": True}
                images = fn.resize(images, size=(transform.side, transform.side), antialias=True, **window)
            images = _degraded(images, given, transform.side)
            if "colour" in given:
                images = fn.coord_transform(images, MT=given["colour"], dtype=types.UINT8)
            if "anchor" in given:
                images = fn.erase(
                    images, anchor=given["anchor"], shape=given["shape"], axes=(0, 1), fill_value=GREY
                )
            if transform.bgr:
                images = fn.color_space_conversion(images, image_type=types.RGB, output_type=types.BGR)
            images = fn.crop_mirror_normalize(
                images, mirror=given["flip"], mean=transform.mean, std=transform.std, output_layout="HWC"
            )
            pipeline.set_outputs(images)
        return pipeline


def _degradation_inputs(transform: Transform, drawn: np.ndarray) -> dict[str, np.ndarray]:
    augment, inputs = transform.augment, {}
    if augment.blackout:
        inputs["bar_anchors"], inputs["bar_shapes"] = black_bars(drawn, transform.side)
    if augment.low_resolution:
        inputs["small_side"] = drawn["side"].astype(np.float32)
        inputs["shrink_filter"], inputs["enlarge_filter"] = drawn["filters"].T.copy()
    if augment.blur:
        inputs["sigma"], inputs["taps"] = drawn["sigma"].copy(), drawn["taps"].copy()
    return inputs


def _degraded(images: Any, given: dict[str, Any], side: int) -> Any:
    if "bar_anchors" in given:
        images = fn.erase(
            images, anchor=given["bar_anchors"], shape=given["bar_shapes"], axes=(0, 1), fill_value=0
        )
    if "small_side" in given:
        for size, name in (given["small_side"], "shrink_filter"), (side, "enlarge_filter"):
            interpolation = fn.cast(given[name], dtype=types.INTERP_TYPE)
            images = fn.resize(
                images, resize_x=size, resize_y=size, interp_type=interpolation, antialias=False
            )
    if "sigma" in given:
        images = fn.gaussian_blur(images, sigma=given["sigma"], window_size=given["taps"])
    return images
