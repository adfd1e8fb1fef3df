"""Plant a fault in every kernel, and turn the first-use check on for a proven back end."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from opreg.runtime import profile, scopes
from opreg.runtime.prepared import Prepared
from opreg.runtime.variants import variants_of


def spoil_with(monkeypatch, change, run=Prepared.run):
    """Have every kernel's first result changed by a function."""

    def spoilt(*args):
        result = run(*args)
        change(result[0] if isinstance(result, tuple) else result)
        return result

    monkeypatch.setattr(Prepared, "run", spoilt)


@contextmanager
def first_use(rig, **options):
    """A scope in which no variant has been checked yet. Gives the warnings of failed checks."""
    failures = []
    profile._profile.cache_clear()
    try:
        with rig.use(**options), pytest.MonkeyPatch.context() as patch:
            live = scopes.active().profile
            device = live.device(torch.empty(0, device=rig.device).device)
            patch.setattr(variants_of(device), "checked", {})
            for decider in live.deciders.values():
                decider.checks_first_use = True
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                yield failures
    finally:
        profile._profile.cache_clear()
    failures += [str(each.message) for each in warned if "failed its check" in str(each.message)]
