import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import pallas_te as te
from pallas_te.kernels.target import Target
from pallas_te.ops import context
from tests.support import oracle
from tests.support.helpers import WIDE, shaped, with_gradients

X, W = oracle.normal(0, 8, 16), oracle.normal(1, 16, 16)


def mesh_of(kind, sms=100):
    return AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, sms, "gpu"))


def test_changing_autocast_retraces_and_an_argument_wins():
    dense = jax.jit(te.dense)
    quantized = dense(X, W)
    with te.autocast(None):
        assert oracle.same_bytes(dense(X, W), X @ W)
        assert oracle.same_bytes(te.dense(X, W, recipe=te.CurrentScaling()), quantized)
        with te.autocast(dtype=jnp.float32):
            assert oracle.same_bytes(dense(X, W), X @ W)
    assert not oracle.same_bytes(quantized, X @ W)
    assert oracle.same_bytes(dense(X, W), quantized)


def test_changing_the_backend_retraces():
    dense = jax.jit(te.dense)
    assert "callback" not in str(dense.trace(X, W).jaxpr)
    with te.backend("interpret"):
        assert "callback" in str(dense.trace(X, W).jaxpr)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_the_backward_pass_takes_its_settings_from_the_forward_pass(wrap):
    recipe = te.CurrentScaling(gradient_format=te.E4M3)

    def loss(x):
        with te.backend("interpret"), te.autocast(recipe):
            return te.dense(x, W).sum()

    traced = str(jax.make_jaxpr(jax.grad(wrap(loss)))(X))
    assert "e5m2" not in traced
    assert "dot_general" not in traced


@pytest.mark.parametrize("kind", ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H800"])
def test_auto_takes_the_kernels_on_hopper_with_a_margin_for_each_pass(kind):
    with te.backend("auto", sm_margin=(4, 16)):
        assert context.targets(mesh_of(kind)) == (Target("pallas", 96), Target("pallas", 84))


@pytest.mark.parametrize("kind", ["NVIDIA B200", "NVIDIA GB200", "NVIDIA B300 SXM6 AC"])
def test_auto_takes_the_kernels_on_data_centre_blackwell(kind):
    assert context.targets(mesh_of(kind))[0] == Target("pallas", 100, chip="blackwell")


def traced_for(kind, recipe):
    with jax.sharding.use_abstract_mesh(mesh_of(kind)):
        return str(jax.make_jaxpr(lambda x, w: te.dense(x, w, recipe=recipe))(shaped(8, 16), shaped(16, 16)))


@pytest.mark.parametrize(
    ("kind", "recipe", "reason"),
    [
        ("NVIDIA H200", te.MXFP8(), "MXFP8 on Hopper"),
        ("NVIDIA H200", te.NVFP4(), "NVFP4 on Hopper"),
        ("NVIDIA GB300", te.Int8(), "int8 product at .* 10.3"),
    ],
    ids=["mxfp8", "four bits", "int8"],
)
def test_a_recipe_that_the_chip_lacks_takes_the_twins_and_warns_once(kind, recipe, reason):
    context._warn_of_twins.cache_clear()
    with pytest.warns(UserWarning, match=reason):
        assert "te_matmul" not in traced_for(kind, recipe)
    with warnings.catch_warnings(action="error"):
        traced_for(kind, recipe)
        assert "te_matmul" in traced_for("NVIDIA B200", recipe)
    with te.backend("pallas"), pytest.raises(ValueError, match=reason):
        traced_for(kind, recipe)


def test_only_the_interpreter_takes_a_chip():
    with te.backend("interpret", chip="blackwell"):
        assert context.targets(mesh_of("NVIDIA H200"))[0].chip == "blackwell"
    with te.backend("interpret", chip="hopper"), pytest.raises(ValueError, match="MXFP8 on Hopper"):
        te.dense(X, W, recipe=te.MXFP8())
    with pytest.raises(ValueError, match="goes by the device"):
        te.backend("pallas", chip="blackwell")
    with pytest.raises(ValueError, match="chip must be"):
        te.backend("interpret", chip="B200")


@pytest.mark.parametrize("name", ["A100-SXM4-80GB", "L40S", "GeForce RTX 5090", "RTX PRO 6000 Blackwell", "GB10"])
def test_auto_on_another_gpu_takes_the_twins_and_warns_once(name):
    context._warn_of_twins.cache_clear()
    mesh = mesh_of(f"NVIDIA {name}")
    with pytest.warns(UserWarning, match=f"are for Hopper.*{name}"):
        assert context.targets(mesh)[0].backend == "xla"
    with warnings.catch_warnings(action="error"):
        context.targets(mesh)


def test_pallas_refuses_what_it_cannot_run_on():
    with te.backend("pallas"):
        with pytest.raises(ValueError, match=r"Blackwell GPUs only.*A100"):
            context.targets(mesh_of("NVIDIA A100-SXM4-80GB"))
        with pytest.raises(ValueError, match="Use backend 'interpret'"):
            te.dense(X, W)
    with te.backend("pallas", sm_margin=100), pytest.raises(ValueError, match="less than the 100 SMs"):
        context.targets(mesh_of("NVIDIA H200"))


@pytest.mark.parametrize("backend", ["pallas", "xla"])
@pytest.mark.parametrize("dtype", WIDE)
def test_shapes_and_dtypes_under_eval_shape(backend, dtype):
    def everything(x, w, wi, wo, scale):
        results = [
            te.quantize(x, te.E5M2).dequantize(),
            te.layer_norm(x, scale, scale),
            te.rms_norm(x, scale, quantizer=te.Quantizer(te.E4M3)).dequantize(),
            te.dense(x, w, scale),
            te.einsum("btd,dn->btn", x, w.astype(dtype)),
            te.norm_dense(x, w, scale=scale),
            te.norm_mlp(x, wi, wo, scale=scale, activation="geglu"),
        ]
        assert {(result.shape, result.dtype) for result in results} == {(x.shape, x.dtype)}
        return sum(results)

    shapes = (100, 100), (100, 2, 77), (77, 100), (100,)
    arguments = [shaped(3, 5, 100, dtype=dtype), *(shaped(*shape, dtype=jnp.float32) for shape in shapes)]
    with te.backend(backend):
        _, gradients = jax.eval_shape(with_gradients(everything), arguments[0], *arguments)
    assert [(g.shape, g.dtype) for g in gradients] == [(a.shape, a.dtype) for a in arguments]
