"""Which timer is chosen, and what it gives."""

import time

import jax.numpy as jnp
import pytest

from pallas_te.harness import timers


def test_without_cupti_the_host_clock_is_used_and_named(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("held by another profiler")

    monkeypatch.setattr(timers.profiler.Cupti, "measure", refuse)
    timer = timers.best_available()
    assert "back-to-back" in timer.method and "held by another profiler" in timer.method
    assert 0.002 <= timer.seconds(time.sleep, [0.002]) < 0.02


def test_cupti_gives_the_median_in_seconds(monkeypatch):
    monkeypatch.setattr(timers.profiler.Cupti, "measure", lambda *_, **__: lambda x: (x, [9.0, 2.0, 1.0]))
    assert timers.best_available().seconds(jnp.negative, [jnp.ones(1)]) == pytest.approx(2e-3)
