"""Adapters over frozen weights: Flax's own, and those of `add_lora`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import P

import pallas_te as te
from pallas_te import layers
from pallas_te.layers import add_lora, linen, merge_lora
from tests.support import oracle
from tests.support.converting import KEY, built, filled, variables_of
from tests.support.freezing import frozen_names

X = oracle.normal(0, 2, 8, 32, dtype=np.float32)
HEADS = linen.AttentionConfig(4, num_kv_heads=2, causal=True, rotary_base=100.0)
call = lambda model, x: model(x)  # noqa: E731


def linear(rngs, kind=nnx.Linear, **options):
    return kind(32, 32, rngs=rngs, **options)


MODELS = {
    "nnx.LoRA": lambda rngs: nnx.LoRA(32, 4, 32, base_module=linear(rngs, layers.nnx.Dense), rngs=rngs),
    "nnx.LoRALinear": lambda rngs: layers.convert(linear(rngs, nnx.LoRALinear, lora_rank=4)),
}


@pytest.mark.parametrize("kind", [*MODELS, "add_lora"])
def test_adapters_train_over_a_frozen_base_and_only_they_have_optimizer_state(kind):
    make = MODELS.get(kind, functools.partial(linear, kind=layers.nnx.Dense))
    model = te.freeze(call, nnx.Sequential(make(nnx.Rngs(0)), make(nnx.Rngs(1))), X)
    model = add_lora(model, rank=4, key=KEY) if kind == "add_lora" else model
    assert len(frozen_names(model)) == 2
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.LoRAParam)
    assert sum(x.size for x in jax.tree.leaves(optimizer.opt_state) if x.ndim) == 2 * 4 * 32 * 4

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.mean(m(X) ** 2), argnums=nnx.DiffState(0, nnx.LoRAParam))(
            model
        )
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(40)]
    assert losses[-1] < losses[0] / 3
    assert all(jnp.any(factor != 0) for factor in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))


LAYERS = {
    "dense": linen.DenseGeneral((3, 5), axis=(-2, -1)),
    "transformer": linen.TransformerLayer(HEADS, 48, "swiglu"),
    "sequential": linen.Sequential([linen.RMSNorm(), linen.Dense(64), linen.Activation("geglu"), linen.Dense(8)]),
    "shared experts": linen.MoE(16, linen.MoEConfig(2, 1, shared_experts=1)),
}


def with_random_adapters(layer, variables, **options):
    variables = add_lora(layer, variables, X, rank=3, key=KEY, **options)
    return variables | {"lora": filled(variables["lora"])}


@pytest.mark.exhaustive(unless="dense|transformer")
@pytest.mark.parametrize("name", LAYERS)
def test_an_adapter_computes_what_its_merged_kernel_does_and_has_that_kernels_gradient(name):
    layer = LAYERS[name]
    variables = with_random_adapters(layer, variables_of(layer, X))

    def loss(prepare, adapters):
        return jnp.sin(layer.apply(prepare(variables | {"lora": adapters}), X) / 30).sum()

    with te.autocast(None):
        adapted, merged = (
            jax.jit(jax.value_and_grad(functools.partial(loss, f)))(variables["lora"]) for f in (dict, merge_lora)
        )
    assert max(jax.tree.leaves(jax.tree.map(oracle.error, adapted, merged))) < 1e-4


def test_both_apis_adapt_the_kernels_that_the_rules_name():
    rules = {"*/out": None, "mlp/wo_kernel": 2}
    layer = LAYERS["transformer"]
    adapters = add_lora(layer, variables_of(layer, X), X, rank=4, key=KEY, rules=rules)["lora"]
    assert jax.tree.map(jnp.shape, adapters) == {
        "self_attention": {"qkv": {"kernel": {"a": (32, 4), "b": (4, 64)}}},
        "mlp": {"wi_kernel": {"a": (32, 4), "b": (4, 96)}, "wo_kernel": {"a": (48, 2), "b": (2, 32)}},
    }
    model = built(lambda rngs: layers.nnx.TransformerLayer(32, HEADS, 48, activation="swiglu", recipe=None, rngs=rngs))
    adapted = add_lora(model, rank=4, key=KEY, rules=rules)
    shapes = [x.shape for x in jax.tree.leaves(nnx.state(adapted, nnx.LoRAParam))]
    assert shapes == [x.shape for x in jax.tree.leaves(adapters)]
    assert not nnx.state(model, nnx.LoRAParam)
    assert oracle.error(nnx.jit(call)(adapted, X), nnx.jit(call)(model, X)) < 1e-6

    nnx.update(adapted, filled(nnx.state(adapted, nnx.LoRAParam)))
    merged = merge_lora(adapted)
    assert jax.tree.structure(nnx.state(merged)) == jax.tree.structure(nnx.state(model))
    assert oracle.error(nnx.jit(call)(merged, X), nnx.jit(call)(adapted, X)) < 1e-4


def scanned(*collections):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x):
            return linen.Dense(32, kernel_init=nn.with_partitioning(nn.initializers.normal(0.2), (None, None)))(x), None

    options = {"split_rngs": {"params": True}, "length": 3, "metadata_params": {nn.PARTITION_NAME: None}}
    return nn.scan(Step, variable_axes=dict.fromkeys(collections, 0), **options)()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_each_scanned_layer_has_its_own_adapter(is_frozen):
    model = scanned("params", "lora")
    variables = model.init(KEY, X)
    variables = with_random_adapters(model, te.freeze(model.apply, variables, X) if is_frozen else variables)
    (a, b), merged = jax.tree.leaves(variables["lora"]), merge_lora(variables)
    before, after = (nn.unbox(v)["params"]["Dense_0"]["kernel"] for v in (variables, merged))
    before, after = (w.dequantize() if is_frozen else w for w in (before, after))
    assert a.shape == (3, 32, 3) and "lora" not in merged
    assert oracle.error(after, before + a @ b) < (0.05 if is_frozen else 1e-6)


class Around(nn.Module):
    """A scan over layers, as a model for training and one for serving may each define it."""

    collections: tuple[str, ...]

    @nn.compact
    def __call__(self, x):
        return scanned(*self.collections)(x)


@pytest.mark.parametrize("model", [Around, nn.remat(Around)])
def test_a_scan_that_would_run_without_the_adapters_it_was_given_is_an_error(model):
    training, serving = model(("params", "lora")), model(("params",))
    variables = training.init(KEY, X)
    serving.apply(variables, X)
    with pytest.raises(ValueError, match=r"Dense_0/kernel is under an nn\.scan .* hide its adapter"):
        serving.apply(add_lora(training, variables, X, rank=2, key=KEY), X)


def test_a_model_that_is_applied_inside_an_adapted_one_needs_no_adapters():
    teacher = scanned("params")
    base = teacher.init(KEY, X)

    class Student(nn.Module):
        @nn.compact
        def __call__(self, x):
            return linen.Dense(32)(x), teacher.apply(base, x)[0]

    variables = Student().init(KEY, X)
    variables["lora"] = {"Dense_0": {"kernel": {"a": jnp.ones((32, 2)), "b": jnp.ones((2, 32))}}}
    _, taught = Student().apply(variables, X)
    np.testing.assert_array_equal(taught, teacher.apply(base, X)[0])


@pytest.mark.parametrize(
    "recipe", [te.CurrentScaling(), te.BlockScaling(), te.Int8()], ids=["current", "block", "int8"]
)
def test_merging_keeps_an_update_that_is_far_smaller_than_the_formats_step(recipe):
    model = te.freeze(call, layers.nnx.Dense(256, 256, recipe=recipe, rngs=nnx.Rngs(0)), jnp.ones(256))
    adapted = add_lora(model, rank=1, key=KEY)
    adapted.kernel_lora.lora_b[...] = jnp.full((1, 256), 1e-3)
    update = adapted.kernel_lora.lora_a[...] @ adapted.kernel_lora.lora_b[...]
    before, after = model.kernel.get_value(), merge_lora(adapted).kernel.get_value()
    assert (after.format, after.granularity, after.dtype) == (before.format, before.granularity, before.dtype)
    assert float(
        jnp.vdot(after.dequantize() - before.dequantize(), update) / jnp.vdot(update, update)
    ) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("recipe", [te.BlockScaling(power_of_two=True), te.MXFP8()], ids=["block", "mxfp8"])
def test_scales_that_are_powers_of_two_stay_so(recipe):
    model = te.freeze(call, layers.nnx.Dense(32, 32, recipe=recipe, rngs=nnx.Rngs(0)), X)
    merged = merge_lora(add_lora(model, rank=1, key=KEY))
    np.testing.assert_array_equal(merged.kernel.get_value().dequantize(), model.kernel.get_value().dequantize())


def test_merging_unties_a_shared_kernel():
    first, second = (layers.nnx.Dense(32, 32, recipe=None, rngs=nnx.Rngs(seed)) for seed in range(2))
    second.kernel = first.kernel
    model = add_lora(nnx.Sequential(first, second), rank=2, key=KEY)
    nnx.update(model, filled(nnx.state(model, nnx.LoRAParam)))
    assert oracle.error(merge_lora(model)(X), model(X)) < 1e-5


def test_a_layer_under_nn_jit_takes_each_calls_rank():
    model = nn.jit(linen.Dense)(4)
    variables = model.init(KEY, X)
    assert [add_lora(model, variables, X, rank=rank, key=KEY)["lora"]["kernel"]["a"].shape[1] for rank in (2, 4)] == [
        2,
        4,
    ]


def test_a_mesh_gives_one_devices_gradients_and_merges_in_place():
    def gradients(model, x):
        return nnx.grad(lambda m: jnp.sin(m(x) / 30).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)

    def adapted(**axes):
        model = layers.nnx.TransformerLayer(32, HEADS, 48, activation="swiglu", recipe=None, **axes, rngs=nnx.Rngs(0))
        model = add_lora(model, rank=3, key=KEY)
        nnx.update(model, filled(nnx.state(model, nnx.LoRAParam)))
        return model

    expected = nnx.jit(gradients)(adapted(), X)
    with jax.set_mesh(jax.make_mesh((2, 2), ("fsdp", "tensor"))):
        model = adapted(fsdp_axes="fsdp", tensor_axes="tensor")
        got = nnx.jit(gradients)(model, jax.device_put(X, P("fsdp", "tensor")))
        assert merge_lora(model).mlp.wi_kernel[...].sharding == model.mlp.wi_kernel[...].sharding
    assert max(map(oracle.error, *map(jax.tree.leaves, (got, expected)))) < 1e-4


def dense():
    return layers.nnx.Dense(4, 4, rngs=nnx.Rngs(0))


def with_manual_axes():
    model = add_lora(dense(), rank=2, key=KEY)
    mesh = jax.make_mesh((1,), ("t",), (jax.sharding.AxisType.Auto,))
    jax.shard_map(lambda x: model(x, contracting_axes="t"), mesh=mesh, in_specs=P(), out_specs=P())(jnp.ones(4))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: add_lora(dense(), rank=0, key=KEY), ValueError, "rank must be"),
        (lambda: add_lora(dense(), rank=None, key=KEY), ValueError, "give no kernel an adapter"),
        (lambda: add_lora(dense(), rank=2, key=0), TypeError, "must be one key"),
        (lambda: add_lora(dense(), rank=2, key=KEY, rules={"kernl": 4}), ValueError, "nearest paths are \\['kernel'"),
        (lambda: add_lora(add_lora(dense(), rank=2, key=KEY), rank=2, key=KEY), ValueError, "has adapters already"),
        (lambda: add_lora(linear(nnx.Rngs(0)), rank=2, key=KEY), ValueError, "use nnx.LoRA or nnx.LoRALinear"),
        (lambda: add_lora(LAYERS["dense"], rank=2, key=KEY), TypeError, "needs the arguments of apply"),
        (
            lambda: add_lora(scanned("params"), scanned("params").init(KEY, X), X, rank=2, key=KEY),
            ValueError,
            "Add 'lora': 0",
        ),
        (lambda: merge_lora(dense()), ValueError, "no adapters"),
        (with_manual_axes, ValueError, "cannot take shard_map's axis arguments"),
    ],
)
def test_bad_arguments_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
