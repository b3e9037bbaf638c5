"""Calling a margin, which may be the user's own: it may ask for the embeddings' norms, and keep state."""

import inspect
from collections.abc import Callable

from torch import Tensor, nn
from torch.func import functional_call

Margin = Callable[..., Tensor]
"""Maps `(cosine, steps)` to the margined target cosine. With a parameter `norms`, it gets those too."""


def takes_norms(margin: Margin | None) -> bool:
    """Return whether the margin has a parameter `norms`."""
    return margin is not None and "norms" in _signature(margin).parameters


def is_margin(margin: Margin) -> bool:
    """Return whether this is an object that can be called with (cosine, steps)."""
    if isinstance(margin, type) or not callable(margin):
        return False
    try:
        _signature(margin).bind(None, 0, **({"norms": None} if takes_norms(margin) else {}))
    except TypeError:
        return False
    return True


def state_of(margin: Margin | None) -> dict[str, Tensor]:
    """Return the live buffers of a margin that is a module."""
    return dict(margin.named_buffers()) if isinstance(margin, nn.Module) else {}


def call_margin(
    margin: Margin | None, cosine: Tensor, steps: float, norms: Tensor | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the margined cosine and the margin's state after this batch. Its own buffers do not change."""
    if margin is None:
        return cosine, {}
    keywords = {} if norms is None else {"norms": norms}
    state = {name: buffer.clone() for name, buffer in state_of(margin).items()}
    given = cosine.clone()  # it may work in place
    if isinstance(margin, nn.Module):
        target = functional_call(margin, state, (given, steps), keywords)
    else:
        target = margin(given, steps, **keywords)
    if not isinstance(target, Tensor) or target.shape != cosine.shape:
        found = f"shape {tuple(target.shape)}" if isinstance(target, Tensor) else f"a {type(target).__name__}"
        raise ValueError(f"the margin must return a tensor of shape {tuple(cosine.shape)}, not {found}")
    if cosine.requires_grad and not target.requires_grad:
        raise ValueError(
            "the margin's result has no gradient: compute it from `cosine` with torch operations"
        )
    return target.to(cosine.dtype), state


def _signature(margin: Margin) -> inspect.Signature:
    return inspect.signature(margin.forward if isinstance(margin, nn.Module) else margin)
