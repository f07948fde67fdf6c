"""A cast kernel that goes wrong, for `check` to catch."""

import dataclasses

from pallas_te.kernels import cast as cast_kernels
from pallas_te.kernels.target import Target


def replace_the_kernel(monkeypatch, faulty):
    """`faulty(twin, specs, **options)` stands in for the cast kernels. `twin` takes the same specs and options."""
    honest = cast_kernels.cast

    def cast(target, value, specs, **options):
        def twin(specs, **options):
            return honest(Target("xla"), value, specs, **options)

        return twin(specs, **options) if target.backend == "xla" else faulty(twin, specs, **options)

    monkeypatch.setattr(cast_kernels, "cast", cast)


def damage_the_last_codes(monkeypatch, damage):
    """The kernels give the twin's result, with the fields that `damage` returns replaced in its last `Codes`."""

    def faulty(twin, specs, **options):
        result = twin(specs, **options)
        *others, last = result.codes
        return result._replace(codes=(*others, dataclasses.replace(last, **damage(last))))

    replace_the_kernel(monkeypatch, faulty)
