"""Training the adapters of a pretrained `Llama`, whose own weights stay as they are, on an Explicit mesh."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding

import pallas_te as te
from examples.models import pretrained, pretrained_fp8
from examples.models.pretrained_config import Config
from examples.models.pretrained_files import Weights
from examples.support import layout
from examples.support.training import Batch, rounding_streams
from pallas_te import layers


def load(config: Config, weights: Weights, recipe: te.Recipe | None, dtype: Any = jnp.bfloat16) -> pretrained.Llama:
    """The model on the mesh in force, with its matrices in `dtype` or, under a recipe, its kernels frozen.

    An FP8 checkpoint's codes are used as they are, so its recipe must be `pretrained_fp8.recipe_for`'s.
    """
    model = nnx.eval_shape(lambda: pretrained.Llama(config, recipe, nnx.Rngs(0), saves_products=False))
    has_codes = recipe is not None and pretrained_fp8.is_quantized(weights)
    values = pretrained.flat(pretrained.from_weights(config, weights, with_kernels=not has_codes))
    if recipe is not None and has_codes:
        values |= {f"layers/{path}": x for path, x in pretrained_fp8.frozen_kernels(config, weights, recipe).items()}
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState))):
        name = "/".join(map(str, path))
        value, sharding = (
            values.pop(name),
            NamedSharding(jax.sharding.get_mesh(), jax.typeof(variable.get_value()).sharding.spec),
        )
        if name in ("embedding", "head") or (name.endswith("kernel") and not has_codes):
            value = value.astype(dtype)
        variable.set_raw_value(jax.device_put(value, te.frozen_specs(value, sharding)))
    nnx.update(model, rounding_streams(nnx.state(model, nnx.RngState), 0))
    return model if recipe is None or has_codes else frozen(model)


def frozen(model: pretrained.Llama) -> pretrained.Llama:
    """With its kernels as codes."""
    tokens = jax.ShapeDtypeStruct((layout.batch_devices(), 1), jnp.int32)
    return te.freeze(lambda model, tokens: model(tokens), model, tokens)


def step(
    optimizer: optax.GradientTransformation, graph: Any, base: Any, adapters: Any, state: Any, batch: Batch
) -> tuple[Any, Any, jax.Array]:
    """One step of the adapters and their optimizer's state. Nothing else has a gradient."""
    loss, gradients = jax.value_and_grad(lambda adapters: nnx.merge(graph, adapters, base).loss(*batch))(adapters)
    updates, state = optimizer.update(gradients, state, adapters)
    return optax.apply_updates(adapters, updates), state, loss


@jax.jit
def _total(model: pretrained.Llama, batch: Any) -> tuple[jax.Array, jax.Array]:
    weight = batch.weights.sum()
    return model.loss(*batch) * weight, weight


def held_out_loss(model: pretrained.Llama, batches: Iterable[Batch]) -> float:
    """The mean over all the targets of all the batches."""
    totals = [jax.device_get(_total(model, shard(batch))) for batch in batches]
    loss, weight = np.sum(totals, axis=0, dtype=np.float64)
    return float(loss / weight)


def shard(batch: Batch) -> Batch:
    """Puts a batch on the devices."""
    return jax.device_put(batch, layout.spec(layout.BATCH_AXES))


def merged_weights(config: Config, weights: Weights, model: pretrained.Llama, rank: int, keep_codes: bool) -> Weights:
    """The checkpoint's tensors with the adapters of `model` added in, as float32.

    With `keep_codes` they go into the frozen kernels. Otherwise they go into the checkpoint's own values, which are
    then rounded only once, as they are saved.
    """
    if not keep_codes:
        trained = nnx.state(model, nnx.LoRAParam)
        model = layers.add_lora(load(config, weights, None, jnp.float32), rank=rank, key=jax.random.key(0))
        nnx.update(model, trained)
    params = jax.device_get(nnx.to_pure_dict(nnx.state(layers.merge_lora(model), nnx.Not(nnx.RngState))))
    return pretrained.to_weights(config, jax.tree.map(pretrained.wide, params, is_leaf=pretrained.is_frozen))
