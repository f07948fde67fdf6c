"""What XLA's GPU compiler makes of the twins and of cuBLASLt's form, with the passes that users get."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_te as te
from pallas_te.kernels import matmul as matmul_module
from pallas_te.kernels.matmul import matmul
from pallas_te.kernels.target import Target
from pallas_te.offline import compile_for_gpu, traffic
from tests.support import oracle
from tests.support.helpers import WIDE, shaped, with_gradients

CUBLASLT_FP8 = "__cublas$lt$matmul$f8"
TARGET = Target("pallas", cublaslt=True)
SCALE = shaped(dtype="f4")


def instructions(compiled):
    return [line for lines in traffic.computations(compiled).values() for line in lines]


def products(compiled):
    """Every matmul that is XLA's: its operands' dtypes, and whether cuBLASLt sums fast, precisely or not at all."""
    found = []
    for line in instructions(compiled):
        if line.opcode == "dot" or line.kind.startswith("__cublas"):
            algorithm = re.search(r"ALG_DOT_ANY_F8_ANY_F8_F32(_FAST_ACCUM)?", line.attributes)
            how = ("fast" if algorithm[1] else "precise") if line.kind == CUBLASLT_FP8 else "not cuBLASLt's FP8"
            found.append((*sorted(operand.dtype for operand in line.inputs[:2]), how))
    return sorted(found)


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", WIDE)
def test_the_cublaslt_form_computes_the_same_product(where, dtype):
    m, n = (4095, 2081) if where == "gpu" else (47, 81)  # Only a large result takes one call.
    lhs, rhs = oracle.normal(0, 1, m, 33, dtype=oracle.E5M2), oracle.normal(1, 1, n, 33, dtype=oracle.E4M3)
    bias, scales = oracle.normal(2, n, dtype=dtype), (1.003, 0.2507)  # bf16 rounds their product down, by 0.2%.
    y = matmul(Target("xla", cublaslt=True), lhs, rhs, *map(jnp.float32, scales), bias, np.dtype(dtype), "precise")
    exact = oracle.f64(lhs) @ oracle.f64(rhs).swapaxes(1, 2) * scales[0] * scales[1] + oracle.f64(bias)
    assert oracle.error(y, exact) < oracle.rounding(dtype) + (2.0**-12 if where == "gpu" else 0)


def compiled_product(batch, m, n, k, dtype=jnp.bfloat16, chip="hopper"):
    function = functools.partial(matmul, TARGET, dtype=np.dtype(dtype), accumulation="fast")
    lhs, rhs = (shaped(batch, rows, k, dtype=oracle.E4M3) for rows in (m, n))
    return compile_for_gpu(function, lhs, rhs, SCALE, SCALE, shaped(n, dtype=dtype), chip=chip)


@pytest.mark.offline
@pytest.mark.parametrize(("batch", "dtype"), [(1, jnp.bfloat16), (1, jnp.float32), (1, jnp.float16), (3, jnp.bfloat16)])
def test_the_cublaslt_form_is_one_fp8_call(batch, dtype):
    compiled = compiled_product(batch, 4096, 2048, 1024, dtype)
    large = [launch.kind for launch in traffic.launches(compiled) if launch.bytes > traffic.MIB]
    assert large == ([CUBLASLT_FP8] if dtype == jnp.bfloat16 else [CUBLASLT_FP8, "fusion"])


# Tiny ones, ones whose K is split, and the smallest that take one call, in several proportions and with a long K.
SHAPES = [(1, 1, 1, 1), (3, 64, 64, 64), (1, 512, 512, 512), (1, 1024, 2048, 2**17), (1, 169, 50257, 767)]
SHAPES += [(1, 2048, 4096, 2**18), (1, 2897, 2897, 2**17), (1, 16, 2**19, 8192), (32, 512, 512, 2**16)]


def rounds_a_scale(compiled):
    return any(line.opcode == "convert" and str(line.outputs[0]) == "bf16[]" for line in instructions(compiled))


@pytest.mark.offline
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("chip", ["hopper", "blackwell"])
def test_at_any_shape_cublaslt_gets_the_scale_unrounded(shape, chip):
    compiled = compiled_product(*shape, chip=chip)
    assert products(compiled) == [("f8e4m3fn", "f8e4m3fn", "fast")]
    assert not rounds_a_scale(compiled)


@pytest.mark.offline
def test_without_excess_precision_the_scale_is_applied_in_float32(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_allow_excess_precision=false")
    launches = traffic.launches(compiled_product(1, 4096, 4096, 64))
    assert [launch.outputs[0].dtype for launch in launches if launch.kind == CUBLASLT_FP8] == ["f32"]


@pytest.mark.offline
@pytest.mark.parametrize("recipe", [te.CurrentScaling(), te.RowwiseScaling(gradient_format=te.E5M2)], ids=["1", "row"])
@pytest.mark.parametrize("backend", [("xla", "auto"), ("pallas", "cublaslt")], ids=["xla", "cublaslt"])
@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "vmap"])
@pytest.mark.exhaustive(unless="plain-xla|plain-cublaslt-1|vmap-xla-1")
def test_all_three_products_reach_cublaslt_in_fp8_with_their_accumulation(mapped, backend, recipe):
    x = shaped(2, 4096, 4096) if mapped else shaped(4096, 4096)
    dense = functools.partial(te.dense, recipe=recipe)
    with te.backend(backend[0], matmul=backend[1]):
        compiled = compile_for_gpu(with_gradients(jax.vmap(dense) if mapped else dense), x, x, x)
    forward, backward = ("f8e4m3fn", "f8e4m3fn", recipe.forward.accumulation), ("f8e4m3fn", "f8e5m2", "precise")
    assert products(compiled) == [forward, backward, backward]
    assert not rounds_a_scale(compiled)


@pytest.mark.offline
def test_a_fusion_that_triton_cannot_compile_offline_goes_to_cublas_with_a_warning(recwarn):
    def wgrad(x, first, second, rest):
        heads = jnp.concatenate([first, second], 3).reshape(1, 512, 4096)
        return jnp.einsum("btk,btn->kn", x, jnp.concatenate([heads, rest, -rest], 2))

    half = shaped(1, 512, 32, 64)
    compiled = compile_for_gpu(wgrad, shaped(1, 512, 1024), half, half, shaped(1, 512, 1024))
    took_cublas = any(line.kind.startswith("__cublas") for line in instructions(compiled))
    assert took_cublas == any("Triton cannot compile" in str(warning.message) for warning in recwarn)
    assert took_cublas or not jax.__version__.startswith("0.11.")


def test_cublaslt_refuses_what_it_would_quietly_widen():
    x, recipe = shaped(16, 16), te.CurrentScaling(forward_format=te.E5M2)
    with te.backend("pallas", matmul="cublaslt"), pytest.raises(ValueError, match="E5M2 by E5M2"):
        jax.eval_shape(functools.partial(te.dense, recipe=recipe), x, x)


@pytest.mark.offline
def test_the_xla_back_end_says_that_it_widens_e5m2_by_e5m2():
    matmul_module._warn_of_wide_e5m2.cache_clear()
    x, recipe = shaped(256, 256), te.CurrentScaling(forward_format=te.E5M2)
    with te.backend("xla"), pytest.warns(UserWarning, match="E5M2 by E5M2.* in bf16") as warned:
        compiled = compile_for_gpu(with_gradients(functools.partial(te.dense, recipe=recipe)), x, x, x)
    assert len(warned) == 1
    assert products(compiled) == [("bf16", "bf16", "not cuBLASLt's FP8")] * 3


def _dense(recipe):
    return lambda x: te.dense(x, jnp.sin(x), recipe=recipe)


def _forward_only(matmul):
    return te.Recipe(matmul, None, None)


E4M3 = te.Quantizer(te.E4M3)
# Each converts to FP8 and straight back, with nothing in between that the compiler has to keep.
ROUND_TRIPS = {
    "fake_quantize": (1, lambda x: te.fake_quantize(x, te.E4M3)),
    "fake_quantize, E5M2 rows": (1, lambda x: te.fake_quantize(x, te.Quantizer(te.E5M2, "row"))),
    "fake_quantize, blocks": (1, lambda x: te.fake_quantize(x, te.Quantizer(te.E4M3, (1, 128)))),
    "dequantize": (1, lambda x: te.quantize(x, te.E4M3).dequantize()),
    "norm": (1, lambda x: te.rms_norm(x, x[0], quantizer=E4M3).dequantize()),
    "fake product": (2, _dense(_forward_only(te.Matmul(E4M3, E4M3, fake=True)))),
    "one operand": (1, _dense(_forward_only(te.Matmul(None, E4M3)))),
    "block scaling": (2, _dense(te.BlockScaling())),
    "mxfp8": (2, _dense(te.MXFP8())),
}


@pytest.mark.offline
@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_the_gpu_compiler_keeps_every_rounding_to_fp8(name):
    tensors, function = ROUND_TRIPS[name]
    with te.backend("xla"):
        compiled = compile_for_gpu(function, shaped(256, 256, dtype="f4"))
    written = [buffer for launch in traffic.launches(compiled) for buffer in launch.outputs]
    assert sum(buffer.bytes for buffer in written if buffer.dtype.startswith("f8")) >= tensors * 256 * 256
