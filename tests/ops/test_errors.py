"""Bad input is refused while tracing, with a message that names the cause."""

import jax
import jax.numpy as jnp
import pytest

import pallas_te as te

X, W, V = jnp.ones((4, 8), jnp.bfloat16), jnp.ones((8, 6), jnp.bfloat16), jnp.ones(8)
WI, WO = jnp.ones((8, 1, 6)), jnp.ones((6, 8))
MATMUL = ((1,), (0,)), ((), ())

TYPE_ERRORS = {
    "x must be bfloat16.*got int32": lambda: te.quantize(jnp.arange(4), te.E4M3),
    "x must be bfloat16.*got complex64": lambda: te.rms_norm(X.astype(jnp.complex64), V),
    "format must be pallas_te.E4M3": lambda: te.quantize(X, jnp.float8_e4m3fn),
    "Quantizer's format": lambda: te.Quantizer("e4m3"),
    "scale must be a real number": lambda: te.quantize(X, te.E4M3, scale=1j),
    "quantized from bfloat16.*got float32": lambda: te.dot_general(te.quantize(X, te.E4M3), W.astype("f4"), MATMUL),
    "An operand must be an array, got None": lambda: te.dot_general(X, None, MATMUL),
    "preferred_element_type must be": lambda: te.dot_general(X, W, MATMUL, None, jnp.int32),
    "kernel must have x's dtype, bfloat16, or be float32": lambda: te.dense(X, W.astype("f2")),
    "wo_kernel must have x's dtype": lambda: te.norm_mlp(X, WI, WO.astype("f2")),
    "bias must be bfloat16": lambda: te.dense(X, W, jnp.arange(6)),
    "got a QuantizedTensor": lambda: te.layer_norm(te.quantize(X, te.E4M3), V),
    "must have FP8 codes": lambda: te.dense(X, jax.tree.map(jnp.bfloat16, te.quantize(W, te.E4M3))),
    "dtype must be bfloat16": lambda: te.autocast(None, dtype=jnp.int8),
}
VALUE_ERRORS = {
    r"scale must be a scalar, got shape \(8,\)": lambda: te.quantize(X, te.E4M3, scale=V),
    "scale must be positive": lambda: te.quantize(X, te.E4M3, scale=0.0),
    r"scale must have shape \(8,\), got \(7,\)": lambda: te.rms_norm(X, V[1:]),
    r"bias must have shape \(6,\)": lambda: te.dense(X, W, V),
    "epsilon must be": lambda: te.layer_norm(X, V, epsilon=-1),
    "at least one dimension": lambda: te.layer_norm(X[0, 0], None),
    "quantizer must be a Quantizer": lambda: te.rms_norm(X, V, quantizer=te.E4M3),
    r"x of shape \(4, 8\) and kernel of shape \(6, 8\) do not fit": lambda: te.dense(X, W.T),
    "need at least 1 dimension": lambda: te.dense(X[0, 0], W),
    "contracting dimensions.*equal sizes": lambda: te.dot_general(X, W.T, MATMUL),
    "distinct dimensions of rhs": lambda: te.dot_general(X, W, (((1,), (2,)), ((), ()))),
    "dimension_numbers must be": lambda: te.dot_general(X, W, (1, 0)),
    "precision='highest' contradicts": lambda: te.dot_general(X, W, MATMUL, "highest"),
    "subscripts 'mk,kn,n->m'": lambda: te.einsum("mk,kn,n->m", X, W),
    "has its own reduction_order": lambda: te.einsum("mk,kn", X, W, reduction_order="sequential"),
    "Give einsum two operands": lambda: te.einsum("mk,kn,nj", X, W, W.T, contracting_axes="data"),
    "subscripts 'mk,k->m'": lambda: te.einsum("mk,k->m", X, W),
    "recipe must be a Recipe": lambda: te.dense(X, W, recipe="fp8"),
    "got <function CurrentScaling": lambda: te.make_dot_general(te.CurrentScaling),
    "granularity must be": lambda: te.Quantizer(te.E4M3, "channel"),
    "accumulation must be": lambda: te.Matmul(None, None, "slow"),
    "Matmul's lhs must be": lambda: te.Matmul(te.E4M3, None),
    "Recipe's dlhs must be": lambda: te.Recipe(None, te.Quantizer(te.E4M3), None),
    "x is quantized to E5M2": lambda: te.dense(te.quantize(X, te.E5M2), W),
    "activation must be one of": lambda: te.norm_mlp(X, WI, WO, activation="tanh"),
    r"wi_kernel must have shape \(hidden, 2, intermediate\)": lambda: te.norm_mlp(X, WI, WO, activation="swiglu"),
    "wo_kernel of shape.*do not fit": lambda: te.norm_mlp(X, WI, WO.T),
    "norm must be 'layer' or 'rms'": lambda: te.norm_dense(X, W, norm="batch"),
    "with norm=None": lambda: te.norm_mlp(X, WI, WO, norm=None, scale=V),
    "backend must be one of": lambda: te.backend("cuda"),
    "sm_margin must be": lambda: te.backend("auto", sm_margin=-1),
    "amax_axes names mesh axis 'data'.*none here": lambda: te.dense(X, W, amax_axes="data"),
}


@pytest.mark.parametrize("message", [*TYPE_ERRORS, *VALUE_ERRORS])
def test_bad_input_names_its_cause(message):
    with pytest.raises(TypeError if message in TYPE_ERRORS else ValueError, match=message):
        (TYPE_ERRORS | VALUE_ERRORS)[message]()
