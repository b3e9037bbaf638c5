"""A torch.compile backend that compiles a network in several pieces.

One compiled backward pass would give all its gradients at its end, too late to send any while it computes.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

Backend = Callable[..., Any]


def in_pieces(backend: Backend, size: int) -> Backend:
    """Return a backend that cuts the graph after every `size` bytes of weights."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    class Splitter(DDPOptimizer):
        def add_param(self, bucket: Any, param: nn.Parameter, name: str) -> None:
            super().add_param(bucket, param, name)
            bucket.size += param.nbytes - param.untyped_storage().nbytes()  # ZeRO's share one storage

    return Splitter(size, lambda piece, _: _Piece(piece, backend), first_bucket_cap=size).compile_fn


class _Piece:
    """A part of the graph that is compiled at its first call, when the strides of its inputs are known.

    DDPOptimizer would learn them in a way that bypasses AOTAutograd's cache, and so trace it at every start.
    """

    def __init__(self, graph: fx.GraphModule, backend: Backend) -> None:
        self._graph, self._backend = graph, backend
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._compiled is None:
            self._compiled = self._compile(inputs)
        return self._compiled(*inputs)

    def _compile(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        from torch._guards import TracingContext, tracing
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        mode = FakeTensorMode(shape_env=ShapeEnv())  # without a ShapeEnv, nothing is cached
        fakes = [mode.from_tensor(x, static_shapes=True) if isinstance(x, Tensor) else x for x in inputs]
        with tracing(TracingContext(mode)):
            return self._backend(self._graph, fakes)
