"""The fused head gives the loss and the gradients of `x @ w` with Optax's loss, in bounded memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import pallas_te as te
from pallas_te import offline
from pallas_te.offline import traffic
from pallas_te.ops.loss import chunks
from tests.support import oracle
from tests.support.helpers import shaped
from tests.support.layouts import WAYS, cpu_mesh, only

HIDDEN, VOCABULARY, TOKENS = 16, 40, (4, 14)
X, W = oracle.normal(0, *TOKENS, HIDDEN, dtype=np.float32), oracle.normal(1, HIDDEN, VOCABULARY, dtype=np.float32)
LABELS = np.random.default_rng(2).integers(VOCABULARY, size=TOKENS, dtype=np.int32)
WEIGHTS = np.random.default_rng(3).choice(np.float32([0, 0.5, 2]), TOKENS)
OPTIONS = {"z_loss": 0.01, "soft_cap": 5.0}


@pytest.fixture(params=["whole", "in chunks"])
def chunking(request, monkeypatch):
    """Chunks of at most five tokens, the last of which overlaps its neighbour."""
    if request.param == "in chunks":
        monkeypatch.setattr(chunks, "LOGITS_BYTES", 5 * VOCABULARY * 4)
        jax.clear_caches()
    yield
    if request.param == "in chunks":
        jax.clear_caches()


def reference(x, w, labels, weights, z_loss=0.0, soft_cap=None, reduction="mean", head=jnp.matmul):
    logits = head(x, w).astype(jnp.float32)
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    losses = (
        optax.softmax_cross_entropy_with_integer_labels(logits, labels) + z_loss * jax.nn.logsumexp(logits, -1) ** 2
    )
    losses *= weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def ours(x, w, labels, weights, **options):
    return te.linear_cross_entropy(x, w, labels, weights=weights, **options)


def with_gradients(loss, x=X, w=W, labels=LABELS, weights=WEIGHTS):
    """The cotangent is not 1, and differs from token to token."""

    @jax.jit
    def step(x, w, labels, weights):
        y, pullback = jax.vjp(lambda x, w, weights: loss(x, w, labels, weights), x, w, weights)
        return y, *pullback(1 + 0.1 * y)

    return step(x, w, labels, weights)


def assert_close(got, want, tolerance=1e-5):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = oracle.f64(ours), oracle.f64(theirs)
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "z-loss and cap"])
def test_the_loss_and_its_gradients_are_optaxs(reduction, options, chunking):
    got, want = (with_gradients(functools.partial(f, reduction=reduction, **options)) for f in (ours, reference))
    assert_close(got, want)
    assert_close(ours(X, W, LABELS, WEIGHTS, reduction=reduction, **options), want[0])


@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.float32])
def test_in_bf16_only_the_logits_and_the_gradients_are_rounded(stored, chunking):
    x, w = X.astype(jnp.bfloat16), W.astype(stored)
    want = with_gradients(functools.partial(reference, head=lambda x, w: x @ w.astype(x.dtype)), x, w)
    assert_close(with_gradients(ours, x, w), want, 2**-7)


def test_a_loss_scale_keeps_float16_gradients_from_underflowing():
    def gradient(loss, dtype):
        scaled = lambda x: 2.0**24 * loss(x, W.astype(dtype), LABELS, WEIGHTS * 2.0**-24, reduction="sum")  # noqa: E731
        return jax.grad(scaled)(X.astype(dtype)).astype(jnp.float32)

    assert_close(gradient(ours, jnp.float16), gradient(reference, jnp.float32), 2**-7)


def test_a_tied_embedding_gets_both_its_gradients():
    def gradient(loss):
        return jax.grad(lambda table: loss(table[LABELS], table.T, LABELS[::-1], WEIGHTS))(jnp.asarray(W.T))

    assert_close(gradient(ours), gradient(reference))


@pytest.mark.parametrize("recipe", [None, te.CurrentScaling()], ids=["wide", "quantized"])
@pytest.mark.parametrize("label", [-100, VOCABULARY])
def test_a_label_out_of_range_gives_nan_unless_it_has_no_weight(label, recipe):
    loss = functools.partial(ours, recipe=recipe)
    ignored = with_gradients(loss, labels=np.where(WEIGHTS == 0, label, LABELS))
    assert_close(ignored[:3], with_gradients(loss)[:3], 0)
    value, dx, dw, _ = with_gradients(loss, labels=np.where(WEIGHTS == 2, label, LABELS))
    assert np.isnan(value) and np.isnan(dx).any() and np.isnan(dw).any()


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_64_bit_label_does_not_wrap_into_range(dtype):
    assert np.isfinite(te.linear_cross_entropy(X, W, LABELS.astype(dtype)))
    assert np.isnan(te.linear_cross_entropy(X, W, LABELS.astype(dtype) + 2**32))


def test_narrow_labels_do_not_wrap_around_a_larger_vocabulary():
    w = oracle.normal(4, HIDDEN, 300, dtype=np.float32)
    assert_close(ours(X, w, (LABELS + 100).astype(np.uint8), WEIGHTS), reference(X, w, LABELS + 100, WEIGHTS))


@pytest.mark.parametrize("tokens", [slice(None), slice(0)], ids=["no weight", "no tokens"])
def test_with_nothing_to_count_the_loss_and_its_gradients_are_zero(tokens):
    value, dx, dw, _ = with_gradients(ours, X[tokens], W, LABELS[tokens], 0 * WEIGHTS[tokens])
    assert value == 0 and not dx.any() and not dw.any() and dw.shape == W.shape


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("soft_cap", [None, 5.0])
def test_a_value_that_is_not_finite_reaches_the_loss(value, soft_cap):
    x = np.where(np.arange(X.size).reshape(X.shape) == 7, value, X).astype(np.float32)
    assert not np.isfinite(te.linear_cross_entropy(x, W, LABELS, soft_cap=soft_cap))


def test_the_head_is_quantized_only_when_it_is_given_a_recipe():
    with te.autocast(te.Int8()):
        assert_close(with_gradients(ours), with_gradients(reference))
        got = with_gradients(functools.partial(ours, recipe=te.INHERIT, **OPTIONS))
        want = with_gradients(functools.partial(reference, head=te.dense, **OPTIONS))
    assert_close(got, want, 1e-3)  # A difference in the last place can move one of dy's codes.


@pytest.mark.parametrize(
    "transform",
    [
        jax.checkpoint,
        lambda loss: lambda *arrays: jax.vmap(loss, (0, None, 0, 0))(*arrays),
        lambda loss: lambda x, w, *rest: jax.lax.map(lambda one: loss(one[0], w, *one[1:]), (x, *rest)),
    ],
    ids=["checkpoint", "vmap", "scan"],
)
def test_transformations_change_nothing(transform, chunking):
    assert_close(with_gradients(transform(ours)), with_gradients(transform(reference)))


def test_a_second_derivative_is_refused():
    with pytest.raises(NotImplementedError, match="no second-order derivatives"):
        jax.grad(lambda w: jax.grad(ours)(X, w, LABELS, WEIGHTS).sum())(W)


@pytest.mark.parametrize(("differentiated", "gemms"), [((0, 1), 3), (0, 2), (1, 2)])
def test_only_the_needed_gemms_run(differentiated, gemms):
    program = jax.jit(jax.value_and_grad(ours, differentiated)).lower(X, W, LABELS, WEIGHTS).compile()
    assert program.as_text().count(" dot(") == gemms


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("way", WAYS)
def test_split_tokens_and_a_split_vocabulary_give_one_devices_results(way, reduction, chunking):
    specs, manual = (
        (P("d", "f"), P(None, "t"), P("d", "f"), P("d", "f")),
        {"d", "t"} if "over" in way else {"d", "f", "t"},
    )
    loss = functools.partial(ours, reduction=reduction, **OPTIONS)

    def on_shards(*shards):
        y = loss(*shards, output_axes="t")
        return y if reduction == "none" else jax.lax.psum(y, tuple(sorted(manual - {"t"})))

    with jax.set_mesh(cpu_mesh(way)):
        split = loss
        if "manual" in way:
            split = jax.shard_map(
                on_shards,
                in_specs=tuple(only(spec, manual) for spec in specs),
                out_specs=only(specs[2], manual) if reduction == "none" else P(),
                axis_names=manual,
                check_vma="unchecked" not in way,
            )
        got = with_gradients(split, *jax.device_put((X, W, LABELS, WEIGHTS), specs))
    assert_close(got, with_gradients(functools.partial(reference, reduction=reduction, **OPTIONS)))


def split_over_t(function, tokens, kernel, check_vma=True):
    with jax.set_mesh(cpu_mesh("auto")):
        specs = tokens, kernel, tokens, tokens
        return jax.jit(jax.shard_map(function, in_specs=specs, out_specs=P(), check_vma=check_vma))(
            X, W, LABELS, WEIGHTS
        )


def test_output_axes_that_split_the_tokens_or_not_the_kernel_give_no_number():
    loss = functools.partial(ours, output_axes="t")
    with pytest.raises(ValueError, match="cannot split the tokens too"):
        split_over_t(loss, P("t"), P(None, "t"))
    with pytest.raises(ValueError, match="must all split the kernel"):
        split_over_t(loss, P(), P())
    assert np.isnan(split_over_t(loss, P("t"), P(None, "t"), check_vma=False))


def test_tokens_that_were_gathered_as_the_error_advises_give_one_devices_loss():
    def loss(x, w, *targets):
        gather = functools.partial(jax.lax.all_gather, axis_name="t", tiled=True)
        return ours(gather(x), w, *gather(targets, to="invarying"), output_axes="t")

    np.testing.assert_allclose(split_over_t(loss, P("t"), P(None, "t")), reference(X, W, LABELS, WEIGHTS), rtol=1e-6)


def test_a_mixed_mesh_must_be_set():
    mesh = jax.make_mesh((2, 2), ("d", "t"), (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto))
    with pytest.raises(ValueError, match=r"under jax\.set_mesh"):
        te.linear_cross_entropy(jax.device_put(X, jax.NamedSharding(mesh, P("d"))), W, LABELS)


@pytest.mark.parametrize("recipe", [None, te.CurrentScaling()], ids=["wide", "quantized"])
@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_fsdp_with_sequence_parallelism_gives_one_devices_results(way, recipe):
    loss = functools.partial(ours, recipe=recipe)
    with jax.set_mesh(cpu_mesh(way)):
        tokens = P(("d", "f"), "t")
        got = with_gradients(loss, *jax.device_put((X, W, LABELS, WEIGHTS), (tokens, P("f", "t"), tokens, P())))
    assert_close(got, with_gradients(loss), 1e-5 if recipe is None else 1e-2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel": W.T}, ValueError, r"kernel \(hidden, vocabulary\), got \(4, 14, 16\) and \(40, 16\)"),
        ({"kernel": W.astype(jnp.bfloat16)}, TypeError, "kernel must have x's dtype"),
        ({"labels": LABELS.astype(np.float32)}, TypeError, "labels must be integers"),
        ({"labels": None}, TypeError, "labels must be integers"),
        ({"labels": LABELS[:, 1:]}, ValueError, r"labels must have the shape .* \(4, 14\), got \(4, 13\)"),
        ({"weights": WEIGHTS[0]}, ValueError, "weights must have the shape"),
        ({"reduction": None}, ValueError, "reduction must be"),
        ({"z_loss": -1.0}, ValueError, "z_loss must be"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be"),
        ({"output_axes": "t"}, ValueError, "output_axes names mesh axis"),
    ],
)
def test_a_bad_argument_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        te.linear_cross_entropy(**{"x": X, "kernel": W, "labels": LABELS} | changes)


def llama_head(tokens, tied):
    def loss(x, w, labels):
        return te.linear_cross_entropy(x, w.T if tied else w, labels)

    w = shaped(128_256, 4096) if tied else shaped(4096, 128_256)
    return offline.compile_for_gpu(
        jax.value_and_grad(loss, (0, 1)), shaped(tokens, 4096), w, shaped(tokens, dtype=jnp.int32)
    )


@pytest.mark.offline
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_llama_3s_head_moves_at_most_16000_mib(tied):
    compiled = llama_head(4096, tied)
    assert traffic.mib_moved(compiled) <= 16_000
    assert compiled.memory_analysis().temp_size_in_bytes <= 2_100 * 2**20


@pytest.mark.offline
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("tokens", [8192, 1_000_003])
def test_its_temporaries_do_not_grow_with_the_tokens(tokens, tied):
    temporaries = llama_head(tokens, tied).memory_analysis().temp_size_in_bytes
    assert temporaries < 4_500 * 2**20
