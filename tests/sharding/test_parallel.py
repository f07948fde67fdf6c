"""The ready-made `shard_map`s, layers on a mesh, and the errors that axes can cause."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import P

import pallas_te as te
from pallas_te import layers
from tests.support import oracle
from tests.support.helpers import with_gradients
from tests.support.layouts import MLP, cpu_mesh

each_mesh = pytest.mark.parametrize("way", ["explicit", "auto"])
OPTIONS = [
    {"tensor_axes": ("f", "t")},
    {"tensor_axes": "t", "data_axes": "d", "fsdp_axes": "f", "sequence_parallel": True},
]


def arrays(*shapes):
    # In float32 no partial sum is rounded, so a whole layer makes the same casts on any mesh.
    return [oracle.normal(seed, *shape, dtype=np.float32) for seed, shape in enumerate(shapes)]


def assert_same(actual, expected):
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, jax.device_get(actual), expected))) < 1e-5


@each_mesh
@pytest.mark.parametrize("options", OPTIONS, ids=["tensor", "everything"])
@pytest.mark.parametrize("tokens", [(4, 4), (16,)], ids=str)
@pytest.mark.exhaustive(unless=r"4\)-everything-explicit|16,\)-everything-auto")
def test_the_wrappers_give_one_devices_answer(way, options, tokens):
    def model(column, row, mlp, x, w1, b1, w2, b2, wi, wo, wi_bias, scale):
        return mlp(row(column(x, w1, b1), w2, b2), wi, wo, wi_bias, b2, scale=scale, activation="geglu")

    arguments = arrays((*tokens, 8), (*tokens, 8), (8, 16), (16,), (16, 8), (8,), (8, 2, 12), (12, 8), (2, 12), (8,))
    expected = jax.jit(with_gradients(functools.partial(model, te.dense, te.dense, te.norm_mlp)))(*arguments)
    wrappers = [
        functools.partial(f, **options) for f in (te.column_parallel_dense, te.row_parallel_dense, te.parallel_mlp)
    ]

    def replicated(*operands):
        y = model(*wrappers, *operands)
        return jax.reshard(y, P()) if way == "explicit" else y

    with jax.set_mesh(cpu_mesh(way)):
        assert_same(jax.jit(with_gradients(replicated))(*jax.device_put(arguments, P())), expected)


@each_mesh
def test_a_wrapper_takes_a_mesh_argument_and_runs_the_kernels(way):
    x, w = arrays((8, 16), (16, 8))
    with te.backend("interpret"):
        y = te.row_parallel_dense(x, w, mesh=cpu_mesh(way), **OPTIONS[1])
    assert y.addressable_shards[0].data.shape == (1, 8)
    assert_same(y, te.dense(x, w))


@each_mesh
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_wrapper_inside_another_shard_map_shares_its_amax_and_has_gradients(way, check_vma):
    dy, x, w = arrays((8, 8), (8, 16), (16, 8))
    x = x.at[0, 0].set(100)

    local = functools.partial(te.row_parallel_dense, tensor_axes=("f", "t"))
    with jax.set_mesh(cpu_mesh(way)):
        op = jax.shard_map(local, in_specs=(P("d"), P()), out_specs=P("d"), axis_names={"d"}, check_vma=check_vma)
        actual = jax.jit(with_gradients(op))(*jax.device_put((dy, x, w), (P("d"), P("d"), P())))
    assert_same(actual, with_gradients(te.dense)(dy, x, w))


def test_explicit_and_auto_axes_mix():
    kinds = jax.sharding.AxisType
    mesh = jax.make_mesh((2, 4), ("a", "c"), (kinds.Explicit, kinds.Auto), devices=jax.devices("cpu"))
    arguments = arrays((4, 4, 8), (4, 4, 8), (8, 1, 12), (12, 8))
    specs = P("a"), P("a"), P("a", None, "c"), P("c", "a")
    placed = jax.device_put(arguments, [jax.NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        actual = jax.jit(with_gradients(te.norm_mlp))(*placed)
    assert_same(actual, with_gradients(te.norm_mlp)(*arguments))
    with pytest.raises(ValueError, match=r"under jax\.set_mesh"):
        te.norm_mlp(*placed[1:])


def annotated(flax):
    init = functools.partial(flax.with_partitioning, jax.nn.initializers.normal(0.3))
    return {
        "wi_kernel_init": init(("f", None, "t")),
        "wo_kernel_init": init(("t", "f")),
        "wi_bias_init": init((None, "t")),
    }


@each_mesh
@pytest.mark.exhaustive(unless="explicit")
def test_nnx_layers_take_partitioning_annotations(way):
    (x,) = arrays((4, 4, 8))
    with jax.set_mesh(cpu_mesh(way)):
        layer = nnx.jit(
            lambda: layers.nnx.LayerNormMLP(8, 12, activation="swiglu", **annotated(nnx), rngs=nnx.Rngs(0))
        )()
        dense = layers.nnx.Dense(8, 8, kernel_metadata={"out_sharding": ("f", "t")}, rngs=nnx.Rngs(0))
        y = nnx.jit(lambda layer, dense, x: dense(layer(x)))(layer, dense, jax.device_put(x, P(("d", "f"), "t")))
    assert nnx.get_partition_spec(nnx.state(layer))["wi_kernel"].get_value() == P("f", None, "t")
    assert layer.wi_kernel.get_value().addressable_shards[0].data.shape == (4, 2, 6)
    assert dense.kernel.get_value().addressable_shards[0].data.shape == (4, 4)
    layer, dense = jax.device_get((layer, dense))
    assert_same(y, dense(layer(x)))


@each_mesh
def test_linen_layers_take_partitioning_annotations(way):
    (x,) = arrays((4, 4, 8))
    layer = layers.linen.LayerNormMLP(12, "swiglu", **annotated(nn))
    variables = layer.init(jax.random.key(0), x)
    specs = nn.get_partition_spec(variables)
    assert (specs["params"]["wi_kernel"], specs["params"]["scale"]) == (P("f", None, "t"), P())
    with jax.set_mesh(cpu_mesh(way)):
        y = jax.jit(layer.apply)(*jax.device_put((unboxed(variables), x), (specs, P(("d", "f"), "t"))))
    assert_same(y, layer.apply(variables, x))


def unboxed(variables):
    return jax.tree.unflatten(jax.tree.structure(nn.get_partition_spec(variables)), jax.tree.leaves(variables))


def test_layers_work_on_shards_inside_shard_map():
    (x,) = arrays((4, 4, 8))
    layout, names = MLP["fsdp, sequence"], ("wi_kernel", "wo_kernel", "wi_bias", "wo_bias", "scale")
    whole = layers.linen.LayerNormMLP(12, "swiglu", "rms")
    module = layers.nnx.LayerNormMLP(8, 12, activation="swiglu", norm="rms", rngs=nnx.Rngs(0))
    parameters = nnx.to_pure_dict(nnx.state(module))
    specs = layout.operands[0], dict(zip(names, layout.operands[1:], strict=True))

    def local(x, parameters):
        linen = whole.clone(intermediate_dim=6).apply({"params": parameters}, x, **layout.axes)
        shard = nnx.clone(module)
        nnx.update(shard, parameters)
        return linen, shard(x, **layout.axes)

    with jax.set_mesh(cpu_mesh("manual")):
        results = jax.jit(jax.shard_map(local, in_specs=specs, out_specs=layout.result))(
            *jax.device_put((x, parameters), specs)
        )
    assert_same(results, (module(x),) * 2)


X, W = np.ones((4, 6, 8), np.float32), np.ones((8, 5), np.float32)


def inside(function, manual="dft", w_spec=P()):  # noqa: B008
    return jax.jit(jax.shard_map(function, in_specs=P(), out_specs=P(), axis_names=set(manual)))(
        X, jax.device_put(W, w_spec)
    )


ERRORS = {
    r"gathered over mesh axes \('f',\)": lambda: inside(lambda x, w: te.dense(x, w[:4], fsdp_axes="f", amax_axes="d")),
    r"gathered over mesh axes \('t',\)": lambda: inside(
        lambda x, w: te.dense(x, w, contracting_axes="t", sequence_axes="t", amax_axes=())
    ),
    r"gathered over mesh axes \('d',\)": lambda: inside(
        lambda x, w: te.dense(x, te.quantize(w[:4] + jax.lax.axis_index("d"), te.E4M3, amax_axes=()), fsdp_axes="d")
    ),
    "its shard's fan-in": lambda: inside(lambda x, _: layers.linen.Dense(4).init(jax.random.key(0), x, fsdp_axes="f")),
    "without reduced or unreduced": lambda: te.dense(X, jax.device_put(W, P(reduced={"d"}))),
    r"axes \('d',\) split the examples of a vmap": lambda: jax.vmap(lambda x: te.dense(x, jax.device_put(W, P("d"))))(
        jax.device_put(X, P("d"))
    ),
    "tensor_axes names mesh axis 'model'": lambda: te.column_parallel_dense(X, W, tensor_axes="model"),
    "must not share an axis": lambda: te.row_parallel_dense(X, W, tensor_axes="t", fsdp_axes="t"),
    r"Dimension 1 of kernel has size 5, which mesh axes \('t',\)": lambda: te.column_parallel_dense(
        X, W, tensor_axes="t"
    ),
    r"Dimension 1 of the result has size 6, which mesh axes \('f', 't'\)": lambda: te.row_parallel_dense(
        X, W, tensor_axes=("f", "t"), sequence_parallel=True
    ),
    "out_sharding names mesh axis 'model'": lambda: te.dense(X, W, out_sharding=P("model")),
    r"Dimension 2 of the result has size 5, which mesh axes \('d',\)": lambda: te.dense(
        X, W, out_sharding=P(None, None, "d")
    ),
    "contracting_axes names mesh axis 'model'": lambda: inside(lambda x, w: te.dense(x, w, contracting_axes="model")),
    "feature_axes names mesh axis 't'": lambda: inside(lambda x, _: te.rms_norm(x, None, feature_axes="t"), "d"),
    "axis_names names mesh axis 'model'": lambda: inside(lambda x, _: te.sharding.global_amax(x, "model")),
    "must be among contracting_axes": lambda: inside(lambda x, w: te.norm_mlp(x, w[:, None], w.T, sequence_axes="t")),
    "also split over Explicit axes": lambda: inside(
        lambda x, w: te.dense(jnp.tile(x, 2), w, fsdp_axes="d"), "d", P("t")
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_bad_axis_is_named(message):
    with jax.set_mesh(cpu_mesh("explicit")), pytest.raises(ValueError, match=message):
        ERRORS[message]()


def test_the_interpreter_refuses_an_auto_mesh():
    with jax.set_mesh(cpu_mesh("auto")), te.backend("interpret"), pytest.raises(ValueError, match="Auto mesh axes"):
        te.dense(X, W)
