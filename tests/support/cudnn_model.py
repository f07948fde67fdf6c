"""cuDNN's two attention calls in `jnp`, so that all the code around them runs on the CPU.

JAX's own wrappers, checks and gradient rule are the real ones. What cuDNN need not write is NaN here, and so is a
softmax with every score masked.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from pallas_te._jax_private import cudnn_attention
from pallas_te._modes import default_modes
from pallas_te.kernels import devices
from pallas_te.offline import stand_in
from pallas_te.ops.attention import dispatch

H100 = devices.Device("NVIDIA H100", True, (9, 0), 132)


def _scores(q, k, bias, q_lengths, kv_lengths, *, scale, variadic_args, mask_type, sliding_window_length, **_):
    """The float32 scores (batch, heads, queries, keys), and which queries and keys lie within their lengths."""
    rows, columns = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])[None]
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, _repeated(k, q), preferred_element_type=jnp.float32) * float(scale)
    seen = jnp.ones(scores.shape, bool)
    if variadic_args[0]:
        assert sliding_window_length is None and bias.dtype == q.dtype  # cuDNN refuses a bias with a window.
        scores += bias.astype(jnp.float32)
        seen &= bias > cudnn_attention.get_large_negative_number(q.dtype)
    if "CAUSAL" in mask_type.name:
        seen &= columns <= rows
    if sliding_window_length is not None:
        seen &= columns > rows - sliding_window_length
    if "PADDING" not in mask_type.name:
        q_lengths, kv_lengths = (jnp.full(len(q), x.shape[1]) for x in (q, k))
    has_query, has_key = q_lengths[:, None] > rows.T, columns < kv_lengths[:, None]
    return jnp.where(seen & has_key[:, None, None], scores, -jnp.inf), has_query, has_key


def _repeated(k, q):
    return jnp.repeat(k, q.shape[2] // k.shape[2], axis=2)


def _written(x, takes_part, like):
    return jnp.where(takes_part[:, :, None, None], x, jnp.nan).astype(like.dtype)


@default_modes()
def _forward(q, k, v, bias, q_lengths, kv_lengths, *_, is_training, **options):
    scores, has_query, _ = _scores(q, k, bias, q_lengths, kv_lengths, **options)
    y = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), _repeated(v, q).astype(jnp.float32))
    logsumexp = jnp.where(has_query[:, None], jax.nn.logsumexp(scores, -1), jnp.nan)
    return [_written(y, has_query, q), logsumexp][: 1 + is_training]


@default_modes()
def _backward(q, k, v, bias, q_lengths, kv_lengths, *rest, **options):
    logsumexp, y, dy = (x.astype(jnp.float32) for x in rest[4:7])
    scores, has_query, has_key = _scores(q, k, bias, q_lengths, kv_lengths, **options)
    is_read = has_query[:, None, :, None]
    weights = jnp.where(is_read, jnp.exp(scores - logsumexp[..., None]), 0)
    keys, values = (_repeated(x, q).astype(jnp.float32) for x in (k, v))
    centred = jnp.einsum("bqhd,bkhd->bhqk", dy, values) - jnp.einsum("bqhd,bqhd->bhq", dy, y)[..., None]
    dscores = jnp.where(is_read, weights * centred, 0)
    dq = jnp.einsum("bhqk,bkhd->bqhd", dscores, keys) * float(options["scale"])
    dk = jnp.einsum("bhqk,bqhd->bkhd", dscores, q.astype(jnp.float32)) * float(options["scale"])
    dv = jnp.einsum("bhqk,bqhd->bkhd", weights, dy)
    dk, dv = (_written(x.reshape(*k.shape[:3], -1, k.shape[3]).sum(3), has_key, k) for x in (dk, dv))
    gradients = [_written(dq, has_query, q), dk, dv]
    if options["variadic_args"][1]:
        shared = tuple(axis for axis in (0, 1) if bias.shape[axis] == 1)
        gradients.append(dscores.sum(shared, keepdims=True).astype(bias.dtype))
    return gradients


for _primitive, _model in (
    (cudnn_attention._dot_product_attention_fwd_p, _forward),
    (cudnn_attention._dot_product_attention_bwd_p, _backward),
):
    mlir.register_lowering(_primitive, mlir.lower_fun(_model), platform="cpu")


@contextlib.contextmanager
def pretend_cudnn(device=H100):
    """Attention finds `device` and cuDNN. The other ops still find the CPU."""
    found = mock.Mock(device=lambda mesh: device)
    with stand_in.for_cudnn(), mock.patch.object(dispatch, "devices", found):
        yield
