"""The stages of a chain other than the product: norm, activation and cast.

A stage's `forward` maps a `Source` to the next and returns what its `backward` will need.
A norm or an activation hands on an `Expression`, so that the cast after it computes it.
"""

import dataclasses
from typing import Any

import numpy as np

from pallas_te.kernels.expression import Dims, Expression, Request
from pallas_te.numerics import scaling
from pallas_te.numerics.formats import Format
from pallas_te.numerics.formulas import Activation, ActivationGradient, Norm
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.operands import Pass, Source
from pallas_te.sharding import norms, steps
from pallas_te.sharding.axes import Axes

type Parameters = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Stage:
    """One step of a chain. `dtype` is that of its output and its output's gradient."""

    dtype: np.dtype

    @property
    def casts_input(self) -> bool:
        """Whether the stage before should find its output's amax rather than write it."""
        return False

    def start(self, run: Pass, parameters: Parameters) -> Parameters:
        """Does what needs no input, before any stage runs."""
        return parameters

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds_cast: bool) -> tuple[Source, Any]:
        raise NotImplementedError

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        """Returns the gradients of the input and of the parameters."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class NormStage(Stage):
    """Parameters: `scale`, `bias`, both or neither. `feature_axes` split the last dimension."""

    norm: Norm
    feature_axes: Axes = ()

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds_cast: bool) -> tuple[Source, Any]:
        array, dtype = run.wide(x, self.dtype), None if feeds_cast else self.dtype
        statistics, wide, amax = norms.forward(run.target, self.norm, array, parameters, dtype, self.feature_axes)
        saved = array, parameters, statistics
        return (Source(norms.output(self.norm, *saved), run.amaxes.add(amax)) if feeds_cast else Source.of(wide)), saved

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        x, parameters, statistics = saved
        gradient = run.wide(dy, self.dtype)
        dx, gradients = norms.backward(run.target, self.norm, x, gradient, parameters, statistics, self.feature_axes)
        return Source.of(dx), gradients


@dataclasses.dataclass(frozen=True)
class ActivationStage(Stage):
    """Maps `(..., parts, features)` to `(..., features)`."""

    activation: Activation

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds_cast: bool) -> tuple[Source, Any]:
        z = run.wide(x, self.dtype)
        return Source(Expression({"z": z}, {}, {}, self.activation, Dims(0, z.ndim - 2, 1))), z

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        matrices = {"z": saved, "dy": run.wide(dy, self.dtype)}
        return Source(Expression(matrices, {}, {}, ActivationGradient(self.activation), Dims(0, saved.ndim - 2, 1))), {}


@dataclasses.dataclass(frozen=True)
class CastStage(Stage):
    """Gives a `QuantizedTensor`, with a straight-through gradient. Parameter: optionally `scale`.

    With `transposed`, the tensor also holds its codes with the first dimension last.
    """

    format: Format
    transposed: bool = False

    @property
    def casts_input(self) -> bool:
        return True

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds_cast: bool) -> tuple[Source, Any]:
        if self.transposed:
            x = x.grouped(Dims(0, 1, len(x.value.shape) - 1))
        assert isinstance(x.value, Expression)
        request = Request(format=self.format, plain=True, transposed=self.transposed, amax="scale" in parameters)
        if request.amax:  # The amax only tells whether the tensor is finite, so the cast can find it.
            scale = parameters["scale"]
            cast = steps.sweep(run.target, x.value, request, scale=scale)
            amax = scaling.amax_of(run.amaxes.add(cast.amax)())
        else:
            # The scale is worked out here, not in the kernel, so that it keeps its replicated type.
            global_amax = run.measured(x).amax
            assert global_amax is not None
            amax = scaling.amax_of(global_amax())
            scale = scaling.scale_from_amax(amax, self.format)
            cast = steps.sweep(run.target, x.value, request, scale=scale)
        scale_inv = scaling.invert(scale, amax)
        return Source(
            QuantizedTensor(data=cast.plain, transposed=cast.transposed, scale_inv=scale_inv, dtype=self.dtype)
        ), None

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        return dy, {}
