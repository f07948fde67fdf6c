"""Grouped matmuls, of operands in the padded layout of `Groups`: their entry point and their twin.

| Ragged | lhs | rhs | Result | In a layer |
|---|---|---|---|---|
| `"m"` | `(1, rows, k)` | `(groups, n, k)` | `(1, rows, n)` | fprop and dgrad |
| `"k"` | `(1, m, rows)` | `(1, n, rows)` | `(groups, m, n)` | wgrad |

Scales lie as they do for `matmul`, with two differences. A tensor scale has an entry for each group. And where K is
ragged a row ends with its group, so row scales are `(groups, m or n)`. A k-step must not span two groups, so there
four-bit codes need groups aligned to two bands.
"""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels import matmul
from pallas_te.kernels.groups import BAND, Groups
from pallas_te.kernels.matmul.accumulator import Accumulator
from pallas_te.kernels.matmul.config import MatmulConfig, Ragged
from pallas_te.kernels.matmul.cublaslt import K_MAJOR
from pallas_te.kernels.matmul.tuning import GemmKey
from pallas_te.kernels.memory import resize
from pallas_te.kernels.target import Target
from pallas_te.numerics.nvfp4 import TwoLevel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GroupedAccumulator(Accumulator):
    """A grouped matmul that has not run. It has no bias. Wide operands need no scales."""

    groups: Groups = dataclasses.field(kw_only=True)
    ragged: Ragged = dataclasses.field(kw_only=True, metadata={"static": True})

    @property
    def key(self) -> GemmKey:
        batch = self.groups.count if self.ragged == "k" else 1
        grouping: dict[str, Any] = {"groups": self.groups.count, "alignment": self.groups.alignment}
        return super().key._replace(batch=batch, ragged=self.ragged, **grouping)

    def compute(self, target: Target, config: MatmulConfig | None = None) -> jax.Array:
        """Runs the matmul by itself, in `config` or else as the target chooses."""
        return _compute(target, config, self)


@jax.jit(static_argnums=(0, 1), inline=True)
def _compute(target: Target, config: MatmulConfig | None, product: GroupedAccumulator) -> jax.Array:
    if target.backend == "xla" or not product.lhs.size * product.rhs.size:
        return twin(product).reshape(product.shape)
    if product.lhs.dtype == jnp.float32:
        if target.backend == "pallas":
            _warn_of_float32()
        return twin(product).reshape(product.shape)
    if product.lhs_scale_inv is None:  # With 16-bit operands the tensor cores' accumulator is float32.
        one = jnp.ones((), jnp.float32)
        product = dataclasses.replace(product, lhs_scale_inv=one, rhs_scale_inv=one, accumulation="fast")
    key = product.key
    chosen = config or matmul.choose(target, key)
    assert isinstance(chosen, MatmulConfig)
    y = matmul.launch_kernel(target, key, chosen, product.operands, None, groups=product.groups)["out"]
    return resize(y, (key.batch, key.m, key.n)).reshape(product.shape)


@functools.cache
def _warn_of_float32() -> None:
    warnings.warn(
        "pallas_te has no kernel for a grouped GEMM in float32, so it runs as a slow loop of XLA's. Compute in "
        "bfloat16 or float16, or quantize all three GEMMs.",
        stacklevel=2,
    )


def twin(product: GroupedAccumulator) -> jax.Array:
    """A loop over the bands, each a dense matmul. `jax.lax.ragged_dot` would multiply every row by every group."""
    groups, key = product.groups, product.key
    bands = jnp.arange(groups.rows // BAND, dtype=jnp.int32), groups.band_groups
    if product.ragged == "m":
        return lax.map(lambda band: _band_product(product, *band).astype(product.dtype), bands)

    def add_band(totals: jax.Array, band: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        index, group, size = band
        total = lax.dynamic_index_in_dim(totals, group, keepdims=False)
        total = jnp.where(size > 0, total + _band_product(product, index, group), total)
        return lax.dynamic_update_index_in_dim(totals, total, group, 0), None

    # The zeros take their type, inside `shard_map`, from a product.
    zeros = jnp.zeros_like(_band_product(product, jnp.int32(0), jnp.int32(0)), shape=(groups.count, key.m, key.n))
    totals, _ = lax.scan(add_band, zeros + groups.fill, (*bands, groups.band_sizes))
    return totals.astype(product.dtype)


def _band_product(product: GroupedAccumulator, band: jax.Array, group: jax.Array) -> jax.Array:
    """In float32: the rows of the result that a band has, or the band's term of its group's result."""
    scheme = product.scheme
    lhs, rhs = (x.mT if mn_major else x for x, mn_major in zip(product.operands, product.mn_major, strict=False))

    def of_band(x: jax.Array, axis: int, size: int = BAND) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, band * size, size, axis)

    def of_group(x: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, group, keepdims=not scheme.is_global or x.ndim > 1)

    lhs, rhs = (of_band(lhs, 1), of_group(rhs)) if product.ragged == "m" else (of_band(lhs, 2), of_band(rhs, 2))
    if product.lhs_scale_inv is None:
        return lax.dot_general(lhs, rhs, K_MAJOR, preferred_element_type=jnp.float32)[0]

    def own_scales(scales: Any, is_weight: bool) -> Any:
        if isinstance(scales, TwoLevel):
            return TwoLevel(own_scales(scales.words, is_weight), of_group(scales.tensor)[0])
        if product.ragged == "k" and scheme.has_blocks:
            return of_band(scales, 1, BAND // scheme.span)
        if product.ragged == "k" or scheme.is_global or is_weight:
            return of_group(scales)
        return of_band(scales, scales.ndim - 1)

    scales = own_scales(product.lhs_scale_inv, is_weight=False), own_scales(product.rhs_scale_inv, is_weight=True)
    return matmul.matmul_twin(lhs, rhs, *scales, None, jnp.dtype(jnp.float32), product.accumulation, scheme)[0]
