"""The detector has to catch each kind of missing synchronization, in the real kernels."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.harness.variants import both_ways
from pallas_te.kernels.cast import cast
from pallas_te.kernels.expression import Dims, Expression
from pallas_te.kernels.matmul import matmul
from pallas_te.kernels.matmul.config import MatmulConfig
from pallas_te.kernels.target import Target
from pallas_te.numerics.scheme import BLOCK, TENSOR
from tests.support import oracle
from tests.support.kernels.races import assert_races, dropped, retraced

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def run_matmul(config=MatmulConfig(128, 256), accumulation="fast", k=768):  # noqa: B008
    codes, one = oracle.normal(0, 1, 128 * config.cluster, k, dtype=oracle.E4M3), jnp.float32(1)
    target = Target("interpret", sms=config.cluster)
    return np.asarray(matmul(target, codes, codes, one, one, None, np.dtype("f4"), accumulation, config))


def transposed_codes(scheme):
    value = Expression.of(oracle.normal(0, 1024, 128), Dims(0, 1, 1))
    return np.asarray(cast(Target("interpret", sms=1), value, both_ways(scheme)[1:]).codes[0].data)


def run_cast():
    return transposed_codes(TENSOR)


def run_block_cast():
    return transposed_codes(BLOCK)


def test_a_wgmma_before_its_barrier_wait_races():
    # The wait still happens, but late, so that the barrier's own bookkeeping has nothing to object to.
    wait, wgmma, postponed = plgpu.barrier_wait, plgpu.wgmma, []

    def postpone(barrier):
        is_consumer = "_consume" in (frame.function for frame in inspect.stack(0))
        (postponed.append if is_consumer else wait)(barrier)

    def multiply_then_wait(*args):
        wgmma(*args)
        wait(postponed.pop())

    with retraced(barrier_wait=postpone, wgmma=multiply_then_wait):
        assert_races(run_matmul)


def test_a_dropped_wgmma_wait_races():
    with dropped("wgmma_wait"):
        assert_races(run_matmul)


def test_a_wgmma_wait_that_leaves_one_too_many_in_flight_races():
    wait = plgpu.wgmma_wait
    with retraced(wgmma_wait=lambda pending: wait(pending + 1)):
        assert_races(run_matmul)


@pytest.mark.parametrize("run", [run_matmul, run_cast, run_block_cast])
@pytest.mark.parametrize("name", ["commit_smem", "wait_smem_to_gmem"])
def test_a_dropped_fence_or_store_wait_races(run, name):
    with dropped(name):
        assert_races(run)


def test_a_multicast_that_does_not_wait_for_the_other_block_races():
    with retraced(ClusterBarrier=lambda collective_axes, **options: plgpu.Barrier(**options)):
        assert_races(lambda: run_matmul(MatmulConfig(128, 256, cluster=2)))


def test_the_interpreter_works_again_after_a_race():
    with dropped("commit_smem"):
        assert_races(run_cast)
    assert oracle.same_bytes(run_cast(), oracle.cast(oracle.normal(0, 1024, 128), oracle.E4M3, 1).T)


def test_releasing_block_scales_without_a_fence_races():
    codes, scales = oracle.normal(0, 1, 128, 1024, dtype=oracle.E4M3), jnp.ones((1, 8, 128))
    arguments = codes, codes, scales, scales, None, np.dtype("f4"), "precise", MatmulConfig(128, 128), BLOCK
    with dropped("commit_smem", caller="add_k_step"):
        assert_races(lambda: np.asarray(matmul(Target("interpret", sms=1), *arguments)))
