"""cuDNN's attention and its gradients, in each way that a mask reaches it, against XLA's in float32."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.harness.cases.case import Case, Outputs, case_name
from pallas_te.harness.inputs import Random
from pallas_te.harness.sizes import BF16, F32
from pallas_te.harness.tolerances import ATTENTION_NOISE, Close
from pallas_te.kernels.target import Target
from pallas_te.ops.attention import cudnn, dispatch
from pallas_te.ops.attention.masks import Masks, Pattern

_BATCH, _HEADS, _KV_HEADS, _HEAD_DIM = 2, 8, 2, 128
_CAUSAL = Pattern(causal=True)


def _right_padded(places: jax.Array) -> Masks:
    return Masks(padding=(places[None] < jnp.array([[len(places) // 3], [0]]))[:, None, None])


def _left_padded(places: jax.Array) -> Masks:
    return Masks(padding=_right_padded(places).padding[..., ::-1])


def _packed(places: jax.Array) -> Masks:
    ids = places[None] // jnp.array([[7], [len(places) // 3]])
    return Masks(query_segments=ids[:, None, :, None], key_segments=ids[:, None, None])


def cases() -> Iterator[Case]:
    even, odd = cudnn.QUERIES_PER_BLOCK, cudnn.QUERIES_PER_BLOCK * 5 // 4 | 1
    yield _case("causal", _CAUSAL, even, lambda _: Masks())
    yield _case("window, right padding", Pattern(causal=True, window=even // 4), odd, _right_padded)
    yield _case("left padding", _CAUSAL, odd, _left_padded)
    yield _case("packed", _CAUSAL, odd, _packed)
    yield _case("bias", Pattern(), odd, lambda _: Masks(), has_bias=True)


def _case(
    kind: str, pattern: Pattern, length: int, masks_of: Callable[[jax.Array], Masks], has_bias: bool = False
) -> Case:
    q, k = (Random((_BATCH, length, heads, _HEAD_DIM), BF16) for heads in (_HEADS, _KV_HEADS))
    operands = {"q": q, "k": k, "v": k} | ({"bias": Random((1, _HEADS, length, length), BF16)} if has_bias else {})

    def step(implementation: dispatch.Implementation, operands: Outputs, dy: jax.Array) -> Outputs:
        masks = masks_of(lax.optimization_barrier(jnp.arange(length)))  # As if they were not known while compiling.

        def attend(x: Outputs) -> jax.Array:
            return dispatch.attend(implementation, pattern, x["q"], x["k"], x["v"], masks._replace(bias=x.get("bias")))

        y, pullback = jax.vjp(attend, operands)
        return {"y": y} | {f"d{name}": gradient for name, gradient in pullback(dy)[0].items()}

    def call(target: Target, operands: Outputs, dy: jax.Array) -> Outputs:
        return step("cudnn", operands, dy)

    @jax.jit
    def reference(*inputs: Outputs | jax.Array) -> Outputs:
        with jax.default_matmul_precision("highest"):
            return step("xla", *jax.tree.map(functools.partial(jnp.asarray, dtype=F32), inputs))

    tolerances = {name: Close(ATTENTION_NOISE) for name in ("y", "dq", "dk", "dv", "dbias")}
    # cuDNN sums the gradient of q with atomic additions, in any order.
    return Case(
        case_name(f"attention {kind}", BF16, q.shape),
        (operands, q),
        call,
        tolerances,
        reference,
        is_deterministic=False,
    )
