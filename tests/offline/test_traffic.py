import jax
import jax.numpy as jnp
import pytest

from pallas_te.offline import compiler, traffic
from tests.support.helpers import shaped

pytestmark = pytest.mark.offline


def test_a_launch_counts_each_operand_and_result_once():
    x, y = shaped(1024, 1024), shaped(1024, 1024, dtype=jnp.float32)
    assert traffic.mib_moved(compiler.compile_for_gpu(lambda x, y: x * x + y, x, y)) == 2 + 4 + 4


def test_a_cublas_workspace_is_not_traffic():
    x = shaped(1024, 1024)
    assert traffic.mib_moved(compiler.compile_for_gpu(jnp.matmul, x, x)) == 6


def test_a_loop_of_known_length_counts_each_trip():
    x = shaped(1024, 1024)
    compiled = compiler.compile_for_gpu(lambda x: jax.lax.fori_loop(0, 7, lambda _, x: jnp.sin(x), x), x)
    assert traffic.mib_moved(compiled) == pytest.approx(4 + 7 * 4, abs=0.01)  # The loop works on a copy of x.


def test_any_other_loop_is_refused_rather_than_miscounted():
    def loop(x):
        return jax.lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x)

    with pytest.raises(ValueError, match="inside while"):
        traffic.launches(compiler.compile_for_gpu(loop, shaped(8)))


def test_a_conditional_counts_as_its_cheapest_branch():
    def function(is_known, x, y):
        return jax.lax.cond(is_known, lambda: 2 * x, lambda: x @ y @ y)

    x = shaped(1024, 1024)
    compiled = compiler.compile_for_gpu(function, shaped(dtype=bool), x, x)
    assert traffic.mib_moved(compiled) == pytest.approx(4, abs=0.01)
