"""The detector has to catch each kind of missing synchronization in Blackwell's matmul."""

import inspect
from unittest import mock

import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_te.kernels.matmul.blackwell import BlackwellMatmul
from pallas_te.kernels.matmul.config import MatmulConfig, Problem
from tests.support.kernels.blackwell_matmul import PAIR, check
from tests.support.kernels.races import assert_races, dropped, retraced

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def run(mode="tensor", tiles=3, steps=3):
    check("interpret", Problem(1, 256, 256 * tiles, 128 * steps), mode, PAIR)


def late(caller, access):
    """The waits for data under the function `caller` move to just after the next call of `plgpu.<access>`."""
    wait, original, postponed = plgpu.barrier_wait, getattr(plgpu, access), []

    def postpone(barrier):
        functions = [frame.function for frame in inspect.stack(0)]
        (postponed.append if caller in functions and "await_reading" not in functions else wait)(barrier)

    def access_then_wait(*args, **options):
        result = original(*args, **options)
        while postponed:
            wait(postponed.pop())
        return result

    return retraced(barrier_wait=postpone, **{access: access_then_wait})


def released_by_a_plain_arrival(which):
    """The multiplier signals `empty` (0) or `ready` (1) as it issues the MMAs, and not when they are done."""
    commit, calls = plgpu.tcgen05_commit_arrive, iter(range(2))
    return retraced(
        tcgen05_commit_arrive=lambda barrier, **options: (
            plgpu.barrier_arrive(barrier) if next(calls) == which else commit(barrier, **options)
        )
    )


@pytest.mark.parametrize(
    ("mode", "caller", "access"),
    [("tensor", "_multiply", "tcgen05_mma"), ("tensor", "product", "async_load_tmem"), ("block", "add_k_step", "load")],
    ids=["full", "ready", "scaled"],
)
@pytest.mark.exhaustive
def test_an_access_before_its_barrier_wait_races(mode, caller, access):
    with late(caller, access):
        assert_races(lambda: run(mode, tiles=1, steps=1))


@pytest.mark.parametrize("which", [0, 1], ids=["empty", "ready"])
@pytest.mark.exhaustive(unless="empty")
def test_a_signal_that_does_not_wait_for_the_tensor_core_races(which):
    with released_by_a_plain_arrival(which):
        assert_races(lambda: check("interpret", Problem(1, 8, 8, 1024), "tensor", MatmulConfig(128, 128)))


@pytest.mark.parametrize(
    ("mode", "name", "caller"),
    [
        ("mx", "wait_load_tmem", None),
        ("tensor", "wait_load_tmem", None),
        ("square", "wait_load_tmem", None),
        ("block", "commit_smem", "add_k_step"),
        ("tensor", "commit_smem", None),
        ("tensor", "wait_smem_to_gmem", None),
    ],
)
@pytest.mark.exhaustive(unless="mx")
def test_a_dropped_fence_or_wait_races(mode, name, caller):
    with dropped(name, caller):
        assert_races(lambda: run(mode))


@pytest.mark.exhaustive
def test_an_mma_that_does_not_wait_for_the_other_blocks_consumer_races():
    with retraced(ClusterBarrier=lambda collective_axes, leader_tracked, **options: plgpu.Barrier(**options)):
        assert_races(run)


@pytest.mark.parametrize("mode", ["mx", "nvfp4", "nvfp4wide"])
@pytest.mark.exhaustive
def test_releasing_an_accumulator_before_its_shared_piece_is_read_races(mode):
    read = BlackwellMatmul._read

    def mirrored(self, refs, turn, offset, columns, release):
        return read(self, refs, turn, 256 - columns - offset, columns, release)

    with retraced(commit_smem=plgpu.commit_smem), mock.patch.object(BlackwellMatmul, "_read", mirrored):
        assert_races(lambda: run(mode))
