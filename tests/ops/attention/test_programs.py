"""What attention compiles to for a GPU: which calls, how much memory, and what it says when it falls back."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from pallas_te._jax_private import cudnn_attention
from pallas_te.kernels.devices import Device
from pallas_te.layers import _attention
from pallas_te.layers._attention import AttentionConfig, Extras
from pallas_te.offline import compile_for_gpu, gpu_mesh, stand_in, traffic, wire
from pallas_te.ops.attention import dispatch
from tests.support.cudnn_model import H100, pretend_cudnn
from tests.support.helpers import shaped

LLAMA = AttentionConfig(8, num_kv_heads=2, causal=True)
KEY = jax.random.key(0)


def program(config, length, dtype=jnp.bfloat16, batch=1, head_dim=64, **masks):
    """A step and its arguments. Each mask is given by its dtype."""

    def step(dy, q, k, v, masks):
        key = jax.random.key(0) if config.dropout_rate else None
        y, pullback = jax.vjp(lambda *heads: _attention.attend(config, *heads, Extras(**masks), key), q, k, v)
        return y, pullback(dy)

    q, k = (shaped(batch, length, heads, head_dim, dtype=dtype) for heads in (8, 2))
    masks = {name: shaped(batch, *[1, 1] * (name == "bias"), length, dtype=kind) for name, kind in masks.items()}
    return step, q, q, k, k, masks


def cudnn_calls(instructions):
    return [line for line in instructions if line.kind == stand_in.TARGET]


@pytest.mark.offline
@pytest.mark.parametrize("window", [None, np.int64(100)])
@pytest.mark.parametrize("length", [1024, 1023])
def test_by_default_a_gpu_makes_one_cudnn_call_each_way_and_offline_compilation_says_what_stands_in(length, window):
    with pytest.warns(stand_in.StandInWarning, match="one launch with the same operands and results"):
        compiled = compile_for_gpu(*program(dataclasses.replace(LLAMA, sliding_window=window), length))
    forward, backward = cudnn_calls(traffic.launches(compiled))
    wide = [sum(x.dtype == "bf16" for x in call.inputs) for call in (forward, backward)]
    assert wide == [3, 5]  # q, k and v, then the result and its cotangent too. There is no bias.
    assert re.search(rf'"sliding_window_length": ?{window or 0}\b', forward.attributes)


def test_outside_offline_compilation_the_target_is_cudnns_own():
    with stand_in.for_cudnn():
        assert cudnn_attention.check_cudnn_version() > 90000
    assert cudnn_attention.get_custom_call_name(False, False, False) == "__cudnn$fmhaSoftmax"


@pytest.mark.offline
def test_padding_that_comes_last_reaches_cudnn_as_lengths():
    compiled = compile_for_gpu(*program(LLAMA, 1023, batch=2, padding_mask=bool))
    launches = traffic.launches(compiled)  # Of each conditional, the cheaper branch.
    assert [[str(x) for x in call.inputs if x.dtype == "s32"] for call in cudnn_calls(launches)] == [["s32[2]"] * 2] * 2
    assert max(math.prod(x.shape) for launch in launches for x in launch.outputs) == 2 * 1024 * 8 * 64 < 2 * 1023**2


GROWING = {
    "cudnn, padded": (LLAMA, {"padding_mask": bool}),
    "cudnn, packed": (LLAMA, {"segment_ids": jnp.int32}),
    "blockwise": (dataclasses.replace(LLAMA, implementation="blockwise"), {"segment_ids": jnp.int32}),
    "dropout": (dataclasses.replace(LLAMA, implementation="blockwise", causal=False, dropout_rate=0.1), {}),
}


@pytest.mark.offline
@pytest.mark.parametrize("name", GROWING)
@pytest.mark.exhaustive(unless="packed|dropout")
def test_memory_is_linear_in_the_length(name):
    config, masks = GROWING[name]
    short, long = (
        compile_for_gpu(*program(config, length, **masks)).memory_analysis().temp_size_in_bytes
        for length in (2**14, 2**17)
    )
    assert long < 1.25 * 8 * short  # Stored scores, or a whole mask, would take 64 times as much.


@pytest.mark.offline
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_on_a_mesh_cudnn_gets_each_devices_own_sequences_and_heads_and_nothing_is_gathered(axis_type):
    mesh = gpu_mesh(axis_type, data=2, tensor=2)
    step, *heads, masks = program(LLAMA, 512, batch=4, padding_mask=bool)
    heads = [x.update(sharding=jax.NamedSharding(mesh, P("data", None, "tensor"))) for x in heads]
    compiled = compile_for_gpu(step, *heads, masks, mesh=mesh)
    forward, _ = cudnn_calls(traffic.launches(compiled))
    assert [x.shape for x in forward.inputs] == [(2, 512, 4, 64), (2, 512, 1, 64), (2, 512, 1, 64), (2,), (2,)]
    assert wire.collectives(compiled) == []


B200, T4 = Device("NVIDIA B200", True, (10, 0), 148), Device("Tesla T4", True, (7, 5), 40)
REASONS = {
    "the layer's dtype is float32": (H100, LLAMA, {"dtype": jnp.float32}),
    "multiple of 8 and at most 256 on this GPU, got 20": (H100, LLAMA, {"head_dim": 20}),
    "at most 128 on this GPU, got 256": (B200, LLAMA, {"head_dim": 256}),
    "this is a Tesla T4": (T4, LLAMA, {}),
    "dropout": (H100, dataclasses.replace(LLAMA, dropout_rate=0.1), {}),
    "round the float32 bias": (H100, LLAMA, {"bias": jnp.float32}),
}


@pytest.mark.parametrize("reason", REASONS)
def test_on_a_gpu_the_fallback_warns_once_with_its_reason_unless_it_was_chosen(reason, recwarn):
    device, config, options = REASONS[reason]
    dispatch._warn_of_blocks.cache_clear()
    with pretend_cudnn(device):
        jax.eval_shape(*program(dataclasses.replace(config, implementation="blockwise"), 16, **options))
        assert not recwarn.list
        jaxprs = [jax.make_jaxpr(step)(*rest) for step, *rest in (program(config, n, **options) for n in (16, 32))]
    (warning,) = recwarn.list
    assert reason in str(warning.message)
    assert not any("dot_product_attention" in str(jaxpr) for jaxpr in jaxprs)


@pytest.mark.parametrize(
    ("flags", "falls_back"),
    [
        ("--xla_gpu_deterministic_ops=true", True),
        ("--a=1 --xla_gpu_exclude_nondeterministic_ops", True),
        ("--xla_gpu_deterministic_ops=True --xla_gpu_deterministic_ops=false", False),
    ],
)
def test_deterministic_ops_take_the_blocks_whose_memory_stays_linear(flags, falls_back, monkeypatch, recwarn):
    monkeypatch.setenv("XLA_FLAGS", flags)
    dispatch._warn_of_blocks.cache_clear()
    with pretend_cudnn():
        jax.eval_shape(*program(LLAMA, 16))
    assert ["determinism" in str(warning.message) for warning in recwarn] == [True] * falls_back


@pytest.mark.offline
def test_a_bias_for_every_sequence_and_head_takes_smaller_blocks():
    step, *heads, masks = program(LLAMA, 4096, batch=16, padding_mask=bool)
    compiled = compile_for_gpu(step, *heads, masks | {"bias": shaped(1, 8, 1, 4096)})
    calls = cudnn_calls(line for lines in traffic.computations(compiled).values() for line in lines)
    assert max(x.bytes for call in calls for x in call.inputs + call.outputs) == 128 * traffic.MIB


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: compile_for_gpu(abs, 1.0, chip="h100"), "chip must be"), (lambda: gpu_mesh(chip="b"), "come first")],
)
def test_a_gpu_that_cannot_be_compiled_for_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_gpu_without_cudnn_falls_back_and_says_so(monkeypatch):
    def missing():
        raise RuntimeError("cuDNN is not detected.")

    with pretend_cudnn(), pytest.warns(UserWarning, match="cuDNN is not detected"), monkeypatch.context() as patch:
        patch.setattr(cudnn_attention, "check_cudnn_version", missing)
        jax.eval_shape(*program(LLAMA, 16, head_dim=24))


def test_asked_for_by_name_cudnn_never_falls_back():
    with pretend_cudnn(), pytest.raises(NotImplementedError, match="fp16/bf16"):
        jax.eval_shape(*program(dataclasses.replace(LLAMA, implementation="cudnn"), 16, dtype=jnp.float32))
