"""Reading sizes as polynomials from a single trace.

Each variable is traced at its own prime, one that divides no dimension of the model. Factoring a
tensor's dimension then tells which variables it is made of, so one trace gives every size.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

Terms = tuple[tuple[str, float], ...]


def _primes(start: int) -> Iterator[int]:
    return (n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _times(left: Terms, right: Terms) -> Terms:
    product: Counter[str] = Counter()
    for (a, x), (b, y) in itertools.product(left, right):
        product["".join(sorted(a + b))] += x * y
    return tuple(sorted(product.items()))


class Reading(NamedTuple):
    """One way to read a trace."""

    stride: int = 1
    """The sides are their primes times this, and the tokens theirs times its square."""
    by_sample: bool = False
    """Whether a tensor of tokens that has no batch is one of a list, with one for each sample."""


class Symbols:
    """A prime for each variable, and the polynomial that a shape made of those primes stands for.

    `constants` are the model's own dimensions. Only a model that `pads` has sides such as h + 1.
    """

    def __init__(
        self, variables: str, constants: Collection[int], pads: bool, reading: Reading
    ) -> None:
        def is_free(prime: int) -> bool:
            return all(constant % prime for constant in constants if constant)

        free = filter(is_free, _primes(17))
        self.values = dict.fromkeys("bhwftra", 1) | {v: next(free) for v in variables if v != "t"}
        self._by_sample = reading.by_sample
        steps = {"h": reading.stride, "w": reading.stride, "t": reading.stride**2}
        self._factors: dict[int, Terms] = {
            prime: ((v, 1 / steps.get(v, 1)),) for v, prime in self.values.items() if prime > 1
        }
        grid = "".join(sorted(set(variables) & set("fhw")))
        if "t" in variables:
            # Joint attention runs over image and text tokens together, so their sum needs a
            # prime too. Both are odd, so it is twice that prime.
            image = math.prod(self.values[v] for v in grid)
            for tokens in free:
                half = (image + tokens) // 2
                if not grid or (next(_primes(half)) == half and is_free(half)):
                    break
            self.values["t"] = tokens
            share = 1 / steps["t"]
            self._factors[tokens] = (("t", share),)
            joint = {image + tokens: ((grid, share), ("t", share))} if grid else {}
            self._factors = joint | self._factors
        for variable in steps.keys() & set(variables):
            self.values[variable] *= steps[variable]
        # A VAE pads a convolution's input by a row or two.
        self._padded = {
            (self.values[v] << power) + extra: (("", extra), (v, 1 << power))
            for v in (grid.replace("f", "") if pads else "")
            for power in range(6)
            for extra in (1, 2)
        }
        self.size = functools.cache(self._size)

    def _size(self, shape: tuple[int, ...], itemsize: int) -> Terms:
        terms: Terms = (("", itemsize),)
        is_padded = len(shape) >= 4 and all(side in self._padded for side in shape[-2:])
        for index, dimension in enumerate(shape):
            if is_padded and index >= len(shape) - 2:
                terms = _times(terms, self._padded[dimension])
                continue
            for factor, meaning in self._factors.items():
                while dimension and dimension % factor == 0:
                    terms, dimension = _times(terms, meaning), dimension // factor
            terms = _times(terms, (("", dimension),))
        used = set("".join(term for term, _ in terms))
        if self._by_sample and "b" not in used and used & set("hwt"):
            return _times(terms, (("b", 1 / self.values["b"]),))
        return terms
