"""The `loss` and `head` sections of a config. It imports nothing heavy."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..runtime.settings import AnyCase, Options, Settings, is_import_path
from ..train.settings import Span

MARGINS = "none", "am", "arc", "sphere", "combined", "adaface"
ALIASES = {None: "none", "softmax": "none", "cosface": "am", "arcface": "arc", "sphereface": "sphere"}
READ_BY = {
    "m": {"am", "arc", "sphere", "adaface"},
    "h": {"adaface"},
    **{key: {"combined"} for key in ("m1", "m2", "m3")},
    "straight_through": {"am", "arc", "adaface"},  # am's gradient is the same either way
    "anneal": {"sphere"},
    "gamma": {"focal"},
    "keep": {"hard"},
}


def _resolve_alias(name: Any) -> Any:
    return ALIASES.get(name, name) if isinstance(name, str | None) else name


def _margin_name(name: Any) -> Any:
    if isinstance(name, str) and is_import_path(name):
        return name
    if (name := _resolve_alias(name.lower() if isinstance(name, str) else name)) not in MARGINS:
        raise ValueError(f"give {', '.join(map(repr, MARGINS))}, or your own as package.module:name")
    return name


Named = BeforeValidator(_resolve_alias)


class LossSettings(Settings):
    margin: Annotated[str, BeforeValidator(_margin_name)] = "am"
    """The margin on the target: `none`, `am` (AM-Softmax, CosFace), `arc` (ArcFace), `sphere` (A-Softmax),
    `combined` for cos(m1 θ + m3) - m2, `adaface`, or [your own](head.md#your-own-margin) as
    `package.module:name`."""
    options: Options = Field(default_factory=dict)
    """Keywords for your own margin, each as `loss.options.KEY`."""
    m: float | None = None
    """The margin's size. By default 0.35 for `am`, 0.5 for `arc`, 4 for `sphere` and 0.4 for `adaface`."""
    h: float = Field(default=0.333, ge=0)
    """How strongly `adaface` follows the embedding's norm."""
    straight_through: bool | None = None
    """Give `arc` or `adaface` the plain cosine's gradient, as arcface_torch and CVLface do. By default only
    `init.checkpoints` turns it on, and a resumed run keeps what it had."""
    m1: float = 1.0
    """The factor on the angle in `combined`."""
    m2: float = 0.2
    """What `combined` takes off the cosine. It is arcface_torch's third margin."""
    m3: float = 0.3
    """What `combined` adds to the angle. It is arcface_torch's second margin."""
    anneal: float = Field(default=1e-4, ge=0)
    """How soon `sphere`'s margin sets in: the plain cosine has max(5, 1000 / (1 + anneal x step)²) parts."""
    scale: float = Field(default=30.0, gt=0)
    """The factor s from cosines to logits."""
    t: float = Field(default=1.2, ge=1)
    """How much support vectors are boosted. 1 turns them off."""
    t_ramp: Span = 0
    """t rises from 1 over this many steps or, below 1, over this fraction of the run."""
    fixed: bool | None = None
    """Boost a support vector's cosine c to c + t - 1, not to the paper's t c + t - 1, which
    [can collapse](paper.md#support-vectors-from-scratch). It is on in a new run, and a resumed run keeps what
    it had."""
    filter: float | None = Field(default=None, ge=0, lt=1)
    """Interclass filtering, for noisy labels: another class's cosine above this counts as 0. arcface_torch
    uses 0.4. Null or 0 is off."""
    mining: Annotated[Literal["none", "focal", "hard"], Named, AnyCase] = "none"
    """How samples are weighted: equally, by focal loss, or by keeping only the hardest of a micro-batch."""
    gamma: float = Field(default=2.0, ge=0)
    """The exponent of `focal`."""
    keep: float = Field(default=0.9, gt=0, le=1)
    """The fraction of samples that `hard` keeps."""

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        if self.options and self.margin in MARGINS:
            raise ValueError(
                f"loss.options: the built-in margin {self.margin} takes none. Set loss.m instead"
            )
        return self

    def unused(self) -> list[str]:
        """Return the keys that are not at their default, but belong to another margin or mining."""
        return [
            f"loss.{key}"
            for key, readers in READ_BY.items()
            if {self.margin, self.mining}.isdisjoint(readers)
            and getattr(self, key) != LossSettings.model_fields[key].default
        ]


class HeadSettings(Settings):
    sample_rate: float = Field(default=1.0, gt=0, le=1)
    """Partial FC: the fraction of each rank's classes that a step uses. The batch's classes always count."""
    state_dtype: Annotated[Literal["float32", "bfloat16"], AnyCase] = "float32"
    """The type of the class centres and their optimiser's tables. `bfloat16` halves their memory,
    [with stochastic rounding](head.md#centres-in-bfloat16). A checkpoint loads into either type."""
    workspace_mb: float | None = Field(default=None, ge=0)
    """MiB per rank for logits kept between passes; the rest are recomputed. The default follows the free
    memory."""
    kernels: Annotated[Literal["auto", "torch"], AnyCase] = "auto"
    """`auto` uses Triton on a GPU, and C++ for a large head on a CPU. `torch` is the plain path."""
