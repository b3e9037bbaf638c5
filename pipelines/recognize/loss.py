"""The head's loss, from the `loss` section of a config."""

import logging
from collections.abc import Callable
from functools import partial

import torch

import partial_fc
from partial_fc.margin_call import Margin, call_margin, takes_norms

from ..runtime.errors import InputError
from ..runtime.user_code import explained, import_named
from ..train.settings import in_steps
from .head_settings import MARGINS, LossSettings

log = logging.getLogger(__name__)


def build_loss(settings: LossSettings, total_steps: int) -> partial_fc.Loss:
    if unused := settings.unused():
        log.warning("The chosen loss.margin and loss.mining do not use %s.", ", ".join(unused))
    margin = _built_in_margin(settings) if settings.margin in MARGINS else _own_margin(settings)
    minings: dict[str, partial_fc.losses.Mining] = {
        "focal": partial_fc.Focal(settings.gamma),
        "hard": partial_fc.Hard(settings.keep),
    }
    ramp = in_steps(settings.t_ramp, total_steps)
    mining, threshold = minings.get(settings.mining), settings.filter or None
    fixed = settings.fixed is not False
    return partial_fc.Loss(margin, settings.t, settings.scale, mining, ramp, fixed, threshold)


def _built_in_margin(settings: LossSettings) -> Margin | None:
    sized: dict[str, Callable[..., Margin]] = {
        "am": partial_fc.AM,
        "arc": partial(partial_fc.Arc, straight_through=bool(settings.straight_through)),
        "adaface": partial(
            partial_fc.AdaFace, h=settings.h, straight_through=bool(settings.straight_through)
        ),
        "sphere": partial(partial_fc.Sphere, decay=settings.anneal),
    }
    try:
        if settings.margin in sized:
            return sized[settings.margin](*([] if settings.m is None else [settings.m]))
        if settings.margin == "combined":
            return partial_fc.Combined(settings.m1, settings.m2, settings.m3)
    except ValueError as error:
        keys = "loss.m" if settings.margin in sized else "loss.m1, loss.m2, loss.m3"
        raise InputError(f"{keys}: {error}. Change it, or leave it at its default.") from None
    return None


def _own_margin(settings: LossSettings) -> Margin:
    """Build the user's own margin, and try it once so that a mistake shows before the run starts."""
    name, named = settings.margin, import_named("loss.margin", settings.margin)
    remedy = "Name a function of (cosine, steps), or a class of such objects, and check loss.options."
    with explained(f"loss.margin: {name} cannot be used", remedy), torch.random.fork_rng(devices=[]):
        margin = named(**settings.options) if isinstance(named, type) else named
        if settings.options and not isinstance(named, type):
            margin = partial(named, **settings.options)
        partial_fc.Loss(margin)
        before, cosine = torch.get_rng_state(), torch.linspace(-0.9, 0.9, 4, requires_grad=True)
        call_margin(margin, cosine, 0, torch.arange(1.0, 5.0) if takes_norms(margin) else None)
        is_random = not torch.equal(before, torch.get_rng_state())
    if is_random:
        raise InputError(
            f"loss.margin: {name} draws from torch's global generator, which differs between the ranks, and "
            "they must agree on every margin. Draw from a torch.Generator that you seed with int(steps)."
        )
    return margin
