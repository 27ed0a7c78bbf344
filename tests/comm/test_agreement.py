"""The one way to raise on every rank."""

import pytest
from support.internals import agreement, default_group
from support.ranks import on_ranks


def scenario_results_of_any_length(world):
    for length in (0, 16_382, 16_383, 100_001):  # JSON adds two quotes, and a record holds 16,384
        texts = ["é"[: rank % 2] + "x" * (length * (rank == 0)) for rank in range(world.size)]
        assert (
            agreement.on_every_rank(default_group(), "a test", lambda t=texts: t[world.rank])
            == texts
        )


def scenario_an_error_keeps_its_kind_and_names_its_rank(world):
    last = world.size - 1
    for error, elsewhere, text in [
        (ValueError("bad"), ValueError, "bad"),
        (TypeError("odd " * 10_000), TypeError, "odd odd"),
        (FileNotFoundError("gone"), RuntimeError, "FileNotFoundError: gone"),
    ]:

        def step(error=error):
            if world.rank == last:
                raise error

        keeps_its_own = world.rank == last and type(error) is not elsewhere
        kind, message = (
            (type(error), "gone") if keeps_its_own else (elsewhere, f"^rank {last}: {text}")
        )
        with pytest.raises(kind, match=message):
            agreement.on_every_rank(default_group(), "a test", step)


def scenario_ranks_in_different_calls(world):
    with pytest.raises(ValueError, match="ranks disagree on the call"):
        agreement.on_every_rank(default_group(), "saving" if world.rank else "loading", int)
    assert agreement.on_every_rank(default_group(), "a test", int) == [0] * world.size


test_on_ranks = on_ranks(__name__)
