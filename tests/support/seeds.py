import pytest


def seeds(quick, total):
    """The seeds of a property test. `make test` runs the first `quick` of them, and `make test-slow` the rest."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(total)]
