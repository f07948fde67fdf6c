"""Every implementation gives the oracle's result and gradients, for every mask, transform and mesh."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from pallas_te.layers import _attention
from pallas_te.layers._attention import AttentionConfig, Extras
from tests.support import attention_cases, oracle
from tests.support.attention_cases import CASES
from tests.support.cudnn_model import pretend_cudnn
from tests.support.layouts import cpu_mesh, only

pytestmark = pytest.mark.filterwarnings("error:Attention runs on XLA")
# On the CPU "auto" is blockwise. With a model of cuDNN, it is cuDNN.
WAYS = {"xla": ("xla", jnp.float32), "blockwise": ("auto", jnp.float32), "cudnn": ("auto", jnp.bfloat16)}


def running(way):
    return pretend_cudnn() if way == "cudnn" else contextlib.nullcontext()


def check(case, way, dtype=None):
    implementation, dtype = WAYS[way][0], dtype or WAYS[way][1]
    masks, arrays = attention_cases.operands(case, dtype)
    with running(way):
        actual = jax.jit(attention_cases.step(attention_cases.function(case, implementation)))(masks, *arrays)
    attention_cases.assert_close(actual, attention_cases.expected(case, masks, *arrays), dtype)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive(unless="cudnn|packed window|mask and bias")
def test_in_one_block(case, way):
    check(case, way)


@pytest.mark.parametrize("way", ["blockwise", "cudnn"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.exhaustive(unless="holes|packed|mask and bias|by key|both ways")
def test_in_many_blocks(case, way, small_blocks):
    check(case, way)


@pytest.mark.parametrize(("way", "dtype"), [("blockwise", jnp.bfloat16), ("cudnn", jnp.float16)])
def test_the_other_dtypes(way, dtype, small_blocks):
    check("infinite bias", way, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_cudnn_itself(case):
    masks, arrays = attention_cases.operands(case, jnp.bfloat16)
    actual = jax.jit(attention_cases.step(attention_cases.function(case, "cudnn")))(masks, *arrays)
    attention_cases.assert_close(actual, attention_cases.expected(case, masks, *arrays), jnp.bfloat16)


def test_on_cudnn_a_huge_negative_bias_shows_no_later_token():
    masks, (_, q, k, v, _) = attention_cases.operands("causal", jnp.bfloat16)
    bias = np.full((1, 1, 1, attention_cases.LENGTH), -1e30, q.dtype)
    with pretend_cudnn():
        y = jax.jit(attention_cases.function("causal", "auto"))(masks, q, k, v, bias)
    np.testing.assert_array_equal(y[:, 0], np.repeat(v[:, 0], 2, axis=1))


def test_on_cudnn_a_huge_bias_on_every_key_of_a_query_changes_no_gradient():
    masks, (*heads, _) = attention_cases.operands("plain", jnp.bfloat16)
    bias = np.where(attention_cases.PLACES[:, None] > 10, -1e9, 0).astype(jnp.bfloat16)[None, None]
    with pretend_cudnn():
        actual = jax.jit(attention_cases.step(attention_cases.function("plain", "auto")))(masks, *heads, bias)
    attention_cases.assert_close(actual, attention_cases.expected("plain", masks, *heads, None), jnp.bfloat16)


@pytest.mark.parametrize("way", ["blockwise", "cudnn"])
@pytest.mark.parametrize("case", ["causal right padding", "mask and bias", "bias by key"])
@pytest.mark.exhaustive(unless="cudnn")
def test_under_vmap_each_example_has_its_own_gradient_of_a_shared_bias(case, way):
    implementation, dtype = WAYS[way]
    masks, (dy, q, k, v, bias) = attention_cases.operands(case, dtype)
    both = np.stack([q, -q], axis=1)
    step = jax.vmap(
        attention_cases.step(attention_cases.function(case, implementation)), (None, None, 1, None, None, None)
    )
    with running(way):
        actual = jax.jit(step)(masks, dy, both, k, v, bias)
    for index in range(2):
        wanted = attention_cases.expected(case, masks, dy, both[:, index], k, v, bias)
        attention_cases.assert_close(jax.tree.map(lambda x, i=index: x[i], actual), wanted, dtype)


BY_BATCH = P(("d", "f"))


@pytest.mark.parametrize("way", ["blockwise", "cudnn"])
@pytest.mark.parametrize("mesh", ["explicit", "auto", "no mesh in force"])
@pytest.mark.parametrize("split", [P(("d", "f"), None, "t"), P("d", "t")], ids=["heads", "sequence"])
@pytest.mark.parametrize("case", ["causal right padding", "left padding", "packed", "mask and bias", "bias by key"])
@pytest.mark.exhaustive(unless="right padding-.*-auto-cudnn|and bias-heads-(auto|explicit)")
def test_on_a_mesh(case, split, mesh, way, small_blocks):
    implementation, dtype = WAYS[way]
    masks, (*heads, bias) = attention_cases.operands(case, dtype)
    # An even length, which a mesh axis can split. The masks stay whole on every device.
    heads, bias = [x[:, :-1] for x in heads], bias if bias is None else bias[..., : max(bias.shape[2] - 1, 1), :-1]
    masks = {name: x[..., :-1, :-1] if name == "mask" else x[:, :-1] for name, x in masks.items()}
    devices = cpu_mesh("explicit" if mesh == "explicit" else "auto")
    if mesh == "explicit" and split[1]:  # The result has whole sequences, and so has its cotangent.
        placed = jax.device_put(heads[0], jax.NamedSharding(devices, P("d")))
    else:
        placed = jax.device_put(heads[0], jax.NamedSharding(devices, split))
    q, k, v = jax.device_put(heads[1:], jax.NamedSharding(devices, split))
    with running(way), jax.set_mesh(None if mesh == "no mesh in force" else devices):
        actual = jax.jit(attention_cases.step(attention_cases.function(case, implementation)))(
            masks, placed, q, k, v, bias
        )
    attention_cases.assert_close(actual, attention_cases.expected(case, masks, *heads, bias), dtype)


@pytest.mark.parametrize("way", ["blockwise", "cudnn"])
@pytest.mark.parametrize("mesh", ["manual", "manual unchecked", "manual over explicit", "manual over auto"])
@pytest.mark.parametrize("case", ["holes", "mask and bias"])
@pytest.mark.exhaustive(unless="bias-manual-|holes-manual over auto-cudnn")
def test_inside_a_shard_map_over_the_batch(case, mesh, way, small_blocks):
    implementation, dtype = WAYS[way]
    masks, arrays = attention_cases.operands(case, dtype)
    manual = {"d"} if "over" in mesh else {"d", "f", "t"}
    local = only(BY_BATCH, manual)
    attend = jax.shard_map(
        attention_cases.function(case, implementation),
        in_specs=(local, local, local, local, P()),
        out_specs=local,
        axis_names=manual,
        check_vma="unchecked" not in mesh,
    )
    with running(way), jax.set_mesh(cpu_mesh(mesh)):
        placed = jax.device_put((masks, *arrays[:-1]), BY_BATCH)
        actual = jax.jit(attention_cases.step(attend))(*placed, arrays[-1])
    attention_cases.assert_close(actual, attention_cases.expected(case, masks, *arrays), dtype)


def test_dropout_drops_the_same_weights_in_any_block_and_in_both_passes(small_blocks):
    _, (dy, q, k, v, _) = attention_cases.operands("causal", jnp.float32)

    def run(implementation, rate):
        config = AttentionConfig(4, num_kv_heads=2, causal=True, dropout_rate=rate, implementation=implementation)
        attend = lambda _, *heads: _attention.attend(config, *heads, Extras(), jax.random.key(0))  # noqa: E731
        return jax.jit(attention_cases.step(attend))(None, dy, q, k, v)

    in_blocks, whole = run("blockwise", 0.3), run("xla", 0.3)
    assert max(map(oracle.error, in_blocks, whole)) < 3 * oracle.rounding(np.float32)
    assert oracle.error(whole[0], run("xla", 0.0)[0]) > 0.2
