"""Every layout, called in every way on 8 CPU devices, gives one device's answer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import pallas_te as te
from tests.support import oracle
from tests.support.helpers import with_gradients
from tests.support.layouts import DENSE, MLP, WAYS, Layout, cpu_mesh, mlp, only
from tests.support.sharded_steps import (
    MLP_ARGUMENTS,
    SHARDED_ROUNDING,
    assert_as_close_as_one_device,
    check_dense,
    sharded_step,
)

each_way = pytest.mark.parametrize("way", WAYS)


@each_way
@pytest.mark.parametrize("name", DENSE)
def test_a_product_and_its_gradients_agree_to_output_rounding(way, name):
    check_dense(way, DENSE[name])


def test_an_unchecked_shard_map_over_explicit_axes_still_shares_its_amax():
    with jax.set_mesh(cpu_mesh("explicit")):
        x = jax.device_put(oracle.normal(0, 8, 8).at[0, 0].set(448), P("d", "t"))
        options = {"in_specs": P("d"), "out_specs": P("d"), "axis_names": {"d"}, "check_vma": False}
        scales = jax.jit(jax.shard_map(lambda x: te.quantize(x, te.E4M3).scale_inv[None], **options))(x)
    assert scales.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("way", "name"),
    [("explicit", "column, sequence, fsdp"), ("manual", "row, sequence, fsdp"), ("manual over explicit", "row")],
)
@pytest.mark.exhaustive(unless="manual-row")
def test_the_kernels_themselves_do_too(way, name):
    with te.backend("interpret"):
        check_dense(way, DENSE[name])


@pytest.mark.parametrize(
    ("way", "name"),
    # A dimension cannot be gathered over its manual axis while it stays split over Explicit ones.
    [(way, name) for way in WAYS for name in MLP if not (way == "manual over explicit" and "fsdp" in name)],
)
@pytest.mark.exhaustive(unless="fsdp, sequence|over explicit-sequence")
def test_a_whole_layer_is_as_close_to_unquantized_as_on_one_device(way, name):
    assert_as_close_as_one_device(sharded_step(way, mlp, MLP[name], *MLP_ARGUMENTS))


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize(
    "operands",
    [
        (P("d", None, "t"), P("f", None, "t"), P("t", "f"), P(), P(), P("t")),
        (P(("d", "f")), P(None, "t", "f"), P("f", "t"), P("t"), P("t"), P()),
        (P(), P("d"), P(None, "t"), P(), P(), P()),
    ],
    ids=["split features", "split gate", "replicated batch"],
)
@pytest.mark.exhaustive(unless="features-explicit|gate-auto")
def test_unusual_layouts_are_right_too(way, operands):
    assert_as_close_as_one_device(sharded_step(way, mlp, Layout(operands, operands[0], {}), *MLP_ARGUMENTS))


@pytest.mark.exhaustive
def test_the_whole_layer_runs_in_the_interpreter_on_an_explicit_mesh():
    with te.backend("interpret"):
        actual = sharded_step("explicit", mlp, MLP["fsdp, sequence"], *MLP_ARGUMENTS)
    assert_as_close_as_one_device(actual)


@pytest.mark.parametrize(("way", "backend"), [*((way, "xla") for way in WAYS), ("explicit", "interpret")])
@pytest.mark.parametrize("spec", [P(("d", "f", "t")), P("t", ("d", "f")), P(None, "d")], ids=str)
def test_quantize_gives_one_devices_scale_and_bytes(way, backend, spec):
    x = oracle.normal(0, 16, 32).at[13, 5].set(1e3)

    def quantize(x):
        q = te.quantize(x, te.E4M3)
        return q.data, q.scale_inv

    expected = quantize(x)
    with jax.set_mesh(cpu_mesh(way)), te.backend(backend):
        if "manual" in way:
            manual = {"d"} if "over" in way else {"d", "f", "t"}
            specs = {"in_specs": only(spec, manual), "out_specs": (only(spec, manual), P())}
            quantize = jax.shard_map(quantize, **specs, axis_names=manual, check_vma="unchecked" not in way)
        data, scale_inv = jax.jit(quantize)(jax.device_put(x, spec))
        assert data.sharding.is_equivalent_to(jax.NamedSharding(cpu_mesh(way), spec), 2)
        _, poisoned = jax.jit(quantize)(jax.device_put(np.where(np.arange(32) == 9, np.nan, x).astype(x.dtype), spec))
    assert oracle.same_bytes(data, expected[0])
    assert all(oracle.same_bytes(shard.data, expected[1]) for shard in scale_inv.addressable_shards)
    assert all(np.isnan(shard.data) for shard in poisoned.addressable_shards)


@each_way
def test_a_bias_is_added_once_however_many_devices_share_the_contraction(way):
    layout = Layout((P("d", ("f", "t")), P(("f", "t")), P()), P("d"), {"contracting_axes": ("f", "t")})
    y, (_, _, dbias) = sharded_step(
        way, te.dense, layout, jnp.ones((4, 8)), jnp.zeros((4, 16)), jnp.ones((16, 8)), jnp.ones(8)
    )
    np.testing.assert_array_equal(y, np.ones((4, 8)))
    np.testing.assert_array_equal(dbias, np.full(8, 4))


NORMS = {
    "by sequence": Layout((P("d", ("f", "t")), P(), P()), P("d", ("f", "t")), {}),
    "by feature": Layout(
        (P("d", None, ("f", "t")), *[P(("f", "t"))] * 2), P("d", None, ("f", "t")), {"feature_axes": ("f", "t")}
    ),
}


@pytest.mark.parametrize(("way", "backend"), [*((way, "xla") for way in WAYS), ("explicit", "interpret")])
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.exhaustive(unless="xla")
def test_a_split_norm_has_one_devices_statistics_and_parameter_gradients(way, backend, name):
    x = oracle.normal(0, 2, 8, 32, dtype=np.float32) + jnp.arange(32)
    dy, scale, bias = (
        oracle.normal(seed, *x.shape[dims:], dtype=np.float32) for seed, dims in ((1, 0), (2, 2), (3, 2))
    )

    def norm(*operands, out_sharding=None, **axes):
        return te.layer_norm(*operands, **axes)

    with te.backend(backend):
        y, gradients = sharded_step(way, norm, NORMS[name], dy, x, scale, bias)
    exact, pullback = oracle.norm(x, scale, bias, centred=True)
    assert max(map(oracle.error, (y, *gradients), (exact, *pullback(dy)))) < 2e-6


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_gradient_taken_inside_shard_map_agrees_with_one_device(check_vma):
    layout, (dy, *operands) = MLP["fsdp, sequence"], MLP_ARGUMENTS

    def local(dy, *operands):
        y, gradients = with_gradients(functools.partial(mlp, **layout.axes))(dy, *operands)
        if not check_vma:  # As with any op, summing the gradients of replicated operands is then the caller's job.
            unused = [tuple(axis for axis in "dft" if not any(only(spec, {axis}))) for spec in layout.operands]
            gradients = tuple(map(jax.lax.psum, gradients, unused))
        return y, gradients

    specs = layout.result, *layout.operands
    with jax.set_mesh(cpu_mesh("manual")):
        step = jax.shard_map(local, in_specs=specs, out_specs=(layout.result, layout.operands), check_vma=check_vma)
        assert_as_close_as_one_device(jax.device_get(jax.jit(step)(*jax.device_put((dy, *operands), specs))))


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize(
    ("subscripts", "specs"),
    [
        ("bmk,bnk->bmn", (P("d", "f", "t"), P("d", None, "t"), P("d", "f"))),
        ("bthk,hkd->btd", (P(("d", "f"), None, "t"), P("t", None, "f"), P(("d", "f"), "t"))),
        ("km,nk->nm", (P("t", "d"), P("f"), P("f", "d"))),
    ],
)
def test_einsum_takes_any_split(way, subscripts, specs):
    inputs, output = subscripts.split("->")
    dy, lhs, rhs = (oracle.normal(seed, *[4] * len(term)) for seed, term in enumerate((output, *inputs.split(","))))
    y, gradients = sharded_step(
        way, functools.partial(te.einsum, subscripts), Layout(specs[:2], specs[2], {}), dy, lhs, rhs
    )
    exact, pullback = oracle.product(subscripts, lhs, rhs)
    assert max(map(oracle.error, (y, *gradients), (exact, *pullback(dy)))) < SHARDED_ROUNDING


@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_under_vmap_each_example_keeps_its_own_scale_on_a_mesh(way):
    x, w = oracle.normal(0, 2, 8, 16) * jnp.array([1, 1000], jnp.bfloat16)[:, None, None], oracle.normal(1, 16, 8)
    with jax.set_mesh(cpu_mesh(way)):
        y = np.asarray(
            jax.jit(jax.vmap(te.dense, (0, None)))(
                *jax.device_put((x, w), (P("d" if way == "auto" else None, "f", "t"), P("t")))
            )
        )
    for index in range(2):
        assert oracle.error(y[index], oracle.product("mk,kn->mn", x[index], w)[0]) < SHARDED_ROUNDING


@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
@pytest.mark.exhaustive(unless="explicit")
def test_scan_of_checkpoint_works_on_a_mesh(way):
    layout, (dy, *operands) = MLP["fsdp, sequence"], MLP_ARGUMENTS

    def once(x, *weights, **options):
        layer = jax.checkpoint(lambda x, _: (mlp(x, *weights, **options), None))
        return jax.lax.scan(layer, x, length=1)[0]

    assert_as_close_as_one_device(sharded_step(way, once, layout, dy, *operands))


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_sharded_arrays_need_no_mesh_context(way, wrap):
    x, w = oracle.normal(0, 8, 16), oracle.normal(1, 16, 8)
    placed = [
        jax.device_put(a, jax.NamedSharding(cpu_mesh(way), spec)) for a, spec in ((x, P("d", "t")), (w, P("t", "f")))
    ]
    y = wrap(te.dense)(*placed)
    assert y.addressable_shards[0].data.shape == (4, 4)
    assert oracle.error(y, oracle.product("mk,kn->mn", x, w)[0]) < SHARDED_ROUNDING


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.exhaustive(unless="auto")
def test_a_quantized_norm_feeds_a_product_on_a_mesh(way):
    def op(x, w, scale, **options):
        return te.dense(te.rms_norm(x, scale, quantizer=te.Quantizer(te.E4M3)), w, **options)

    arguments = [
        oracle.normal(seed, *shape, dtype=np.float32)
        for seed, shape in enumerate([(4, 4, 8), (4, 4, 16), (16, 8), (16,)])
    ]
    layout = Layout((P("d", "t"), P("f", "t"), P()), P("d", None, "t"), {})
    errors = jax.tree.map(oracle.error, sharded_step(way, op, layout, *arguments), with_gradients(op)(*arguments))
    assert max(jax.tree.leaves(errors)) < 2e-6
