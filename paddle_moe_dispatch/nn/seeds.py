"""A seed for each expert, so that its values do not depend on which rank holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .._paddle import keep_random_state, paddle
from .._paddle.tensors import deferred_initializer


@dataclass(frozen=True)
class Seeds:
    """When called, seeds Paddle's generators for the expert of an id."""

    first: int

    def __call__(self, expert_id: int) -> None:
        paddle.seed(self.first + expert_id)

    @contextmanager
    def renewed(self, has_idle_rank: bool) -> Iterator[Callable[[int], None]]:
        """Seeds for drawing the experts again, which follow Paddle's generators. Those advance by
        one draw if the caller has drawn for its last expert, and otherwise stay as they are.

        A rank with no experts cannot tell which it was, so where there is one, all ranks advance.
        """
        if not paddle.in_dynamic_mode():
            with generators_kept():
                yield self
            return
        with generators_kept():
            seeds, untouched = Seeds(self.first + _draw_seed()), _peek()

            def seed_for(expert_id: int) -> None:
                nonlocal untouched
                seeds(expert_id)
                untouched = _peek()

            yield seed_for
            has_drawn = _peek() != untouched
        if has_drawn or has_idle_rank:  # or a copy of this layer would get the same values
            _draw_seed()


def _draw_seed() -> int:
    return int(paddle.randint(1, 2**30, [1], "int64").item())


def _peek() -> list[float]:
    """The next values of the kind that initialisers draw."""
    with generators_kept():
        return list(paddle.rand([2], "float32").tolist())


@contextmanager
def generators_kept() -> Iterator[None]:
    restore = keep_random_state()
    try:
        yield
    finally:
        restore()


@contextmanager
def own_seeds() -> Iterator[Seeds]:
    """Seeds for new experts. In all, Paddle's generators advance by one draw, so the layers made
    after them do not depend on which experts this rank holds."""
    seeds = Seeds(_draw_seed())
    with generators_kept():
        yield seeds


def draw_later_from_here(parameters: Iterable[paddle.Tensor]) -> None:
    """Have those that `paddle.LazyGuard` left without values take them, in turn, from the
    generators as they are now."""
    waiting = [(one, own) for one in parameters if (own := deferred_initializer(one))]
    if not waiting:
        return
    resume = keep_random_state()

    def from_here(initializer: Callable[..., object]) -> Callable[..., None]:
        def initialize(*arguments: object) -> None:
            nonlocal resume
            with generators_kept():
                resume()
                initializer(*arguments)
                resume = keep_random_state()

        return initialize

    for parameter, initializer in waiting:
        parameter.set_init_func(from_here(initializer))
