"""What a Llama-3-8B MLP block moves through memory, counted from its program for an H100."""

import math

import jax
import jax.numpy as jnp
import pytest

from pallas_te.layers import linen
from pallas_te.offline import compiler, traffic
from tests.helpers import shaped, with_gradients

pytestmark = pytest.mark.offline

TOKENS, HIDDEN, INTERMEDIATE = 8192, 4096, 14336
X = shaped(TOKENS, HIDDEN)
BLOCK = linen.LayerNormMLP(INTERMEDIATE, "swiglu", "rms", use_bias=False, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)


@pytest.fixture(scope="module")
def variables():
    return jax.eval_shape(BLOCK.init, jax.random.key(0), X)


@pytest.fixture(scope="module")
def training(variables):
    return compiler.compile_for_h100(with_gradients(BLOCK.apply), X, variables, X)


def test_forward_and_backward_move_at_most_6800_mib_in_30_launches(training):
    assert 6768 <= traffic.mib_moved(training) <= 6800  # The lower bound is the count by hand.
    assert len(traffic.launches(training)) <= 30


def test_only_matmuls_and_the_norms_gradient_write_a_wide_tensor(training):
    def is_large(buffer):
        return math.prod(buffer.shape) >= TOKENS * HIDDEN

    launches = traffic.launches(training)
    wide = [launch.kernel for launch in launches if any(is_large(b) and "f8" not in b.dtype for b in launch.outputs)]
    assert sorted(name.split("_")[1] for name in wide) == ["matmul"] * 6 + ["rms"]
    assert all(launch.kernel for launch in launches if any(map(is_large, launch.inputs + launch.outputs)))


def test_inference_casts_each_operand_once_in_one_orientation(variables):
    launches = traffic.launches(compiler.compile_for_h100(BLOCK.apply, variables, X))
    codes = [buffer.bytes for launch in launches for buffer in launch.outputs if "f8" in buffer.dtype]
    assert sorted(codes) == [TOKENS * HIDDEN, INTERMEDIATE * HIDDEN, TOKENS * INTERMEDIATE, 2 * INTERMEDIATE * HIDDEN]
