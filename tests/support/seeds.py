import pytest


def more(*values):
    """A further case of a costly test, which `make test-more` runs."""
    return pytest.param(*values, marks=pytest.mark.more)


def seeds(in_ci, total):
    """The seeds of a property test. `make test` and `make test-more` share the first `in_ci`, and the rest are slow."""
    quick = (in_ci + 1) // 2
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(in_ci, total)]
    return [*range(quick), *map(more, range(quick, in_ci)), *slow]
