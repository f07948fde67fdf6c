"""cuDNN's flash attention, for every mask.

cuDNN knows causal masks, causal windows and lengths by itself. Any other mask has to reach cuDNN as a bias with an
entry for each query and key. That bias is made for one block of queries at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_te.kernels import xla_flags
from pallas_te.kernels.devices import Device
from pallas_te.kernels.memory import resize, round_up
from pallas_te.ops.attention import blocks
from pallas_te.ops.attention.masks import Block, Gradients, Pattern, finite_bias, sees_a_key, visible

# Enough to fill the GPU. A block's bf16 bias over 8,192 keys takes 32 MiB.
QUERIES_PER_BLOCK = 2048
# A bias that differs between sequences or heads takes smaller blocks: the sequences or heads then fill the GPU.
_BIAS_ROWS, _FEWEST_QUERIES = 8 * QUERIES_PER_BLOCK, 128

type Saved = tuple[jax.Array, jax.Array]  # The result, and each softmax's logsumexp as (batch, queries, heads).


class _Call(NamedTuple):
    """One block's call of cuDNN.

    Attributes:
      attend: A function of q, k and v, padded to even lengths, and the bias.
      has_query: Which queries' results to keep, if not all. The rest are zeros, whatever cuDNN leaves there.
      has_key: The same for the gradients of keys.
    """

    attend: Callable[..., jax.Array]
    has_query: jax.Array | None = None
    has_key: jax.Array | None = None


def obstacle(device: Device, pattern: Pattern, operands: Block) -> str | None:
    """Why cuDNN cannot compute this attention and its gradients on a GPU, if it cannot."""
    q, bias = operands.q, operands.masks.bias
    # Only on Hopper does the backward pass take heads of 256 in every version that JAX supports.
    largest_head = 256 if device.chip == "hopper" else 128
    head_dim = q.shape[3]
    if device.capability < (8, 0):
        return f"it needs an NVIDIA GPU of compute capability 8 or more, and this is a {device.kind}"
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 or float16, and the layer's dtype is {q.dtype}"
    if head_dim % 8 or head_dim > largest_head:
        return f"head_dim must be a multiple of 8 and at most {largest_head} on this GPU, got {head_dim}"
    if pattern.dropout_rate:
        return "through JAX its dropout takes no key, so every step would drop the same weights"
    if bias is not None and bias.dtype != q.dtype:
        return f"it would round the {bias.dtype} bias to {q.dtype}. Cast the bias if that is precise enough"
    if xla_flags.given("xla_gpu_deterministic_ops") or xla_flags.given("xla_gpu_exclude_nondeterministic_ops"):
        return "XLA_FLAGS asks for determinism, for which its backward pass would store a value for every score"
    if jax.config.jax_check_tracer_leaks:
        return "jax_check_tracer_leaks is on, and JAX's own wrappers of cuDNN fail that check"
    try:
        heads = jax.ShapeDtypeStruct((1, 2, 1, head_dim), q.dtype)
        jax.eval_shape(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"), heads)
    except (RuntimeError, SystemError) as error:  # A missing libcudnn raises `SystemError`.
        return f"JAX cannot load or use the library ({error})"
    return None


def forward(pattern: Pattern, operands: Block) -> Saved:
    """The result, and the statistics that the backward pass needs."""

    def with_lengths() -> Saved:
        return _run(_call_with_lengths(pattern, operands), operands)

    def with_bias() -> Saved:
        def attend(block: Block) -> Saved:
            return _run(_call_with_bias(pattern, block), block)

        empty = jnp.zeros_like(operands.q), jnp.zeros_like(operands.q[..., 0], jnp.float32)
        return blocks.forward(attend, pattern, _block_size(operands), operands, empty)

    return _choose(pattern, operands, with_lengths, with_bias)


def backward(pattern: Pattern, operands: Block, saved: Saved, dy: jax.Array) -> Gradients:
    """The gradients of `forward`."""

    def with_lengths() -> Gradients:
        return _pull_back(_call_with_lengths(pattern, operands), operands, *saved, dy)

    def with_bias() -> Gradients:
        def pull_back(block: Block, *per_query: jax.Array) -> Gradients:
            return _pull_back(_call_with_bias(pattern, block), block, *per_query)

        return blocks.backward(pull_back, pattern, _block_size(operands), operands, *saved, dy)

    return _choose(pattern, operands, with_lengths, with_bias)


def _block_size(operands: Block) -> int:
    batch, heads = jnp.broadcast_shapes((1, 1), *(mask.shape[:2] for mask in jax.tree.leaves(operands.masks)))
    return min(QUERIES_PER_BLOCK, round_up(max(_BIAS_ROWS // (batch * heads), 1), _FEWEST_QUERIES))


def _choose[T](pattern: Pattern, operands: Block, with_lengths: Callable[[], T], with_bias: Callable[[], T]) -> T:
    padding = operands.masks.padding
    has_other_masks = bool(jax.tree.leaves(operands.masks._replace(padding=None)))
    if has_other_masks or (pattern.window is not None and not pattern.causal):
        return with_bias()
    if padding is None:
        return with_lengths()
    # Lengths describe padding that comes last, and only the values show whether it does.
    pads_last = jnp.all(padding[..., :-1] >= padding[..., 1:])
    return lax.cond(pads_last, with_lengths, with_bias)


def _call_with_lengths(pattern: Pattern, block: Block) -> _Call:
    (batch, queries, *_), keys, padding = block.q.shape, block.k.shape[1], block.masks.padding
    window = None if pattern.window is None else (pattern.window - 1, 0)
    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=pattern.causal, local_window_size=window, implementation="cudnn"
    )
    if padding is None and queries % 2 == keys % 2 == 0:
        return _Call(attend)
    real_keys = jnp.int32(keys) if padding is None else padding.sum((1, 2, 3), jnp.int32)
    key_lengths = jnp.broadcast_to(real_keys, (batch,))
    # A query at a padded place still sees the real keys, unless its window has left them behind.
    before, _ = pattern.reach(queries)
    query_lengths = jnp.where(key_lengths > 0, jnp.minimum(key_lengths + before, queries), 0)
    # cuDNN is never given an empty softmax: an empty sequence is computed as one token, and discarded.
    attend = functools.partial(
        attend, query_seq_lengths=jnp.maximum(query_lengths, 1), key_value_seq_lengths=jnp.maximum(key_lengths, 1)
    )
    return _Call(attend, _is_within(query_lengths, queries), _is_within(key_lengths, keys))


def _is_within(lengths: jax.Array, size: int) -> jax.Array:
    return jnp.arange(size).reshape(1, -1, 1, 1) < lengths.reshape(-1, 1, 1, 1)


def _call_with_bias(pattern: Pattern, block: Block) -> _Call:
    queries, keys = block.q.shape[1], block.k.shape[1]

    def whole(x: jax.Array) -> jax.Array:
        """cuDNN broadcasts only the batch and the heads."""
        x = jnp.broadcast_to(x, (*x.shape[:2], queries, keys))
        return resize(x, (*x.shape[:2], round_up(queries, 2), round_up(keys, 2)))

    seen = visible(pattern, block)
    mask = whole(seen)
    # A query that sees nothing is shown the first key, and discarded: a softmax of masked scores is not safe.
    mask |= ~mask.any(-1, keepdims=True) & (jnp.arange(mask.shape[3]) == 0).reshape(1, 1, 1, -1)
    # cuDNN skips what its own causal mask hides, but that mask starts at the block's corner.
    is_causal = pattern.causal and isinstance(block.first_query, int) and block.first_query == 0

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None) -> jax.Array:
        if (bias := finite_bias(bias)) is not None:
            bias = _safe_bias(whole(bias), mask, q.dtype)
        return jax.nn.dot_product_attention(q, k, v, bias, mask, is_causal=is_causal, implementation="cudnn")

    return _Call(attend, sees_a_key(seen))


def _safe_bias(bias: jax.Array, mask: jax.Array, dtype: Any) -> jax.Array:
    """A bias with the same softmax, whose largest visible entry in each row is small.

    With a bias like -1e9 on every key, a float32 logsumexp loses the scores, and the gradients come out many times too
    large. And JAX masks by adding -2**41, or -2**15 in float16, so no visible key may sink below that.
    """
    bias = bias.astype(jnp.float32)
    largest = lax.stop_gradient(jnp.where(mask, bias, jnp.finfo(jnp.float32).min).max(-1, keepdims=True))
    shift = jnp.where(jnp.abs(largest) > 256, largest, 0)  # Shifting a small bias would only round it again.
    return jnp.where(mask, jnp.maximum(bias - shift, -(2.0**14)), 0).astype(dtype)


def _run(call: _Call, block: Block) -> Saved:
    """JAX gives out neither cuDNN's backward call nor its float32 statistics, but a pullback holds both."""
    y, pullback = jax.vjp(call.attend, *map(_to_even_length, (block.q, block.k, block.v)), block.masks.bias)
    (logsumexp,) = filter(_is_logsumexp, jax.tree.leaves(pullback))
    queries = block.q.shape[1]
    return _kept(y[:, :queries], call.has_query), logsumexp.swapaxes(1, 2)[:, :queries]


def _pull_back(call: _Call, block: Block, y: jax.Array, logsumexp: jax.Array, dy: jax.Array) -> Gradients:
    """Traces the forward call again, and swaps the saved results into its pullback. The new call is then dead code."""
    dead, pullback = jax.vjp(call.attend, *map(_to_even_length, (block.q, block.k, block.v)), block.masks.bias)

    def restored(residual: jax.Array) -> jax.Array:
        if _is_logsumexp(residual):
            return _to_even_length(logsumexp).swapaxes(1, 2)
        return _to_even_length(y) if residual is dead else residual

    dq, dk, dv, dbias = jax.tree.map(restored, pullback)(_to_even_length(_kept(dy, call.has_query)))
    dk, dv = (_kept(resize(gradient, block.k.shape), call.has_key) for gradient in (dk, dv))
    return Gradients(_kept(resize(dq, block.q.shape), call.has_query), dk, dv, dbias)


def _is_logsumexp(residual: jax.Array) -> bool:
    return residual.dtype == jnp.float32 and residual.ndim == 3


def _to_even_length(x: jax.Array) -> jax.Array:
    """JAX refuses the gradient of a sequence of odd length."""
    return resize(x, (x.shape[0], round_up(x.shape[1], 2), *x.shape[2:]))


def _kept(x: jax.Array, keep: jax.Array | None) -> jax.Array:
    return x if keep is None else jnp.where(keep, x, 0)
