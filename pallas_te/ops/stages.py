"""The stages of a chain other than the product: norm, activation and cast.

A stage's `forward` maps a `Source` to the next and returns what its `backward` will need.
A norm or an activation hands on an `Expression`, so that the cast after it computes it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_te.kernels.devices import Capability
from pallas_te.kernels.expression import Dims, Expression
from pallas_te.kernels.norm import Output
from pallas_te.kernels.target import Target
from pallas_te.numerics import fake
from pallas_te.numerics.formats import Float8
from pallas_te.numerics.formulas import Activation, ActivationGradient, Norm
from pallas_te.numerics.recipe import Quantizer
from pallas_te.numerics.rounding import Noise
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.numerics.tiling import Tiling
from pallas_te.ops import casts
from pallas_te.ops.sources import Pass, Source, needs_amax
from pallas_te.sharding import norms
from pallas_te.sharding.axes import Axes, Spec

type Parameters = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Stage:
    """One step of a chain. `dtype` is that of its output and its output's gradient."""

    dtype: np.dtype

    @property
    def input_quantizer(self) -> Quantizer | None:
        """What it casts its input with. If there is one, the stage before need not write its output."""
        return None

    def without_kernel(self, capability: Capability) -> str | None:
        """What it does that no kernel covers on such a GPU, if anything."""
        return None

    def for_target(self, target: Target) -> "Stage":
        """The stage that suits this target's matmul."""
        return self

    def start(self, run: Pass, parameters: Parameters) -> Parameters:
        """Does what needs no input, before any stage runs."""
        return parameters

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds: Quantizer | None) -> tuple[Source, Any]:
        raise NotImplementedError

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        """Returns the gradients of the input and of the parameters."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class NormStage(Stage):
    """Parameters: `scale`, `bias`, both or neither. `feature_axes` split the last dimension."""

    norm: Norm
    feature_axes: Axes = ()

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds: Quantizer | None) -> tuple[Source, Any]:
        array = run.wide(x, self.dtype)
        wanted: Output = self.dtype if feeds is None else "amax" if needs_amax(feeds) else "statistics"
        statistics, wide, amax = norms.forward(run.target, self.norm, array, parameters, wanted, self.feature_axes)
        saved = array, parameters, statistics
        if feeds is None:
            return Source.of(wide), saved
        return Source(norms.output(self.norm, *saved), None if amax is None else run.amaxes.add(amax)), saved

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        x, parameters, statistics = saved
        gradient = run.wide(dy, self.dtype)
        dx, gradients = norms.backward(run.target, self.norm, x, gradient, parameters, statistics, self.feature_axes)
        return Source.of(dx), gradients


@dataclasses.dataclass(frozen=True)
class ActivationStage(Stage):
    """Maps `(..., parts, features)` to `(..., features)`."""

    activation: Activation

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds: Quantizer | None) -> tuple[Source, Any]:
        z = run.wide(x, self.dtype)
        return Source(Expression({"z": z}, {}, {}, self.activation, Dims(0, z.ndim - 2, 1))), z

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        matrices = {"z": saved, "dy": run.wide(dy, self.dtype)}
        return Source(Expression(matrices, {}, {}, ActivationGradient(self.activation), Dims(0, saved.ndim - 2, 1))), {}


@dataclasses.dataclass(frozen=True)
class CastStage(Stage):
    """Gives a `QuantizedTensor`, with a straight-through gradient.

    Its parameters are `scale` or `bound` if one is given, and `seeds` for stochastic rounding.

    Attributes:
      tiling: For row and block scales, what they cover.
      split: For those and for stochastic rounding, the manual axes that split each dimension.
      transposed: Also make codes with the first dimension last, for a sum over it.
    """

    quantizer: Quantizer
    tiling: Tiling | None = None
    split: Spec = ()
    transposed: bool = False

    @property
    def input_quantizer(self) -> Quantizer:
        return self.quantizer

    def without_kernel(self, capability: Capability) -> str | None:
        return casts.without_kernel(self.quantizer, capability)

    def for_target(self, target: Target) -> Stage:
        return dataclasses.replace(self, transposed=False) if target.reads_either_way and self.tiling is None else self

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds: Quantizer | None) -> tuple[Source, Any]:
        ndim = len(x.value.shape)
        rows = self.tiling.rows if self.tiling else min(1, ndim) if self.transposed else max(ndim - 1, 0)
        x = x.grouped(Dims(0, rows, ndim - rows))._replace(seeds=parameters.get("seeds"))
        assert isinstance(x.value, Expression)
        noise = x.noise(self.quantizer, 0, self.split)
        if self.tiling is None:
            arrays = self._per_tensor(run, x, parameters, noise)
        else:
            arrays = self._tiled(run, x.value, self.tiling, parameters.get("bound"), noise)
        clipped = None
        if self.quantizer.clip_gradient and run.saves:
            clipped = fake.is_clipped(x.value.evaluate(), self.quantizer.format, arrays["scale_inv"])
        return Source(self.tensor(**arrays)), clipped

    def tensor(self, **arrays: Any) -> QuantizedTensor:
        """The result, given its arrays."""
        format, power_of_two = self.quantizer.format, self.quantizer.power_of_two
        named = None if isinstance(format, Float8) else format
        return QuantizedTensor(
            **arrays, dtype=self.dtype, code_format=named, tiling=self.tiling, power_of_two=power_of_two
        )

    def _per_tensor(self, run: Pass, x: Source, parameters: Parameters, noise: Noise | None) -> dict[str, Any]:
        assert isinstance(x.value, Expression)
        orientations = dict.fromkeys({False, self.transposed}, noise)
        request, noises = casts.request_for(self.quantizer, orientations), casts.by_orientation(orientations)
        if "scale" in parameters:
            cast, _ = casts.at_given_scale(run, x.value, request, parameters["scale"], None, noises)
        else:  # Worked out outside the kernel, the scale keeps its replicated type.
            cast = casts.at_own_scale(run, run.measured(x), request, self.quantizer, None, noises)
        return {"data": cast.plain, "transposed": cast.transposed, "scale_inv": cast.scale_inv}

    def _tiled(
        self, run: Pass, value: Expression, tiling: Tiling, bound: jax.Array | None, noise: Noise | None
    ) -> dict[str, Any]:
        hows = [casts.describe(self.quantizer, tiling.over_rows, False), casts.describe(self.quantizer, True, True)]
        hows = hows[: 1 + self.transposed]
        plain, *others = casts.per_row_or_block(run, value, hows, self.split, None, [noise] * len(hows), bound)[0]
        assert plain.scale_inv is not None
        arrays = {"data": plain.data, "scale_inv": tiling.to_natural(plain.scale_inv, value.shape)}
        return arrays | ({"transposed": others[0].data, "transposed_scale_inv": others[0].scale_inv} if others else {})

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        return dy if saved is None else Source.of(jnp.where(saved, 0, run.wide(dy, self.dtype))), {}


@dataclasses.dataclass(frozen=True)
class GradientCastStage(CastStage):
    """Passes its input on, and casts the gradient instead."""

    def forward(self, run: Pass, x: Source, parameters: Parameters, feeds: Quantizer | None) -> tuple[Source, Any]:
        return x, parameters

    def backward(self, run: Pass, saved: Any, dy: Source) -> tuple[Source, Parameters]:
        return super().forward(run, dy, saved, None)[0], {}
