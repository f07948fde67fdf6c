"""The language model's training step, compiled for B200s."""

import dataclasses

import jax
import pytest
from jax.sharding import AxisType

import pallas_te as te
from examples import train_lm
from examples.support import common
from pallas_te.offline import compiler
from tests.support.kernels.compiled import compile_soundly
from tests.support.language_model import EVERY_AXIS, TINY, corpus_for

pytestmark = pytest.mark.offline


@pytest.mark.parametrize("recipe", [*common.RECIPES, "int8"])
@pytest.mark.parametrize("sizes", [{"data": 1}, EVERY_AXIS], ids=["1", "8"])
@pytest.mark.exhaustive(unless="^1-current$")
def test_the_language_models_step_compiles_to_blackwells_kernels(sizes, recipe, quick_compiles):
    model = dataclasses.replace(TINY.model, width=256, mlp_width=256)
    job, mesh = (
        dataclasses.replace(TINY, model=model, length=256),
        compiler.gpu_mesh(AxisType.Explicit, "blackwell", **sizes),
    )
    trainer = train_lm.make_trainer(job, common.RECIPES.get(recipe, te.Int8(weight_gradient=True)), mesh)
    batch = corpus_for(job).training_batch(0, 0)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=trainer.batch_sharding), batch)
    kernels = compile_soundly(trainer.step, trainer.abstract_state, batch, chip="blackwell", mesh=mesh)
    products = [kernel.ptx for kernel in kernels if "matmul" in kernel.name]
    assert products
    assert all("tcgen05.mma" in ptx and ("block_scale" in ptx) == (recipe in ("mxfp8", "nvfp4")) for ptx in products)
