"""Random numbers that are the same, to the last bit, on every machine and Python version.

`random` promises that for none of its distributions, and the last bits of `math.log` and `math.exp` are the C
library's. So this uses only SHA-512 and the operations that IEEE 754 defines exactly: + - * / and the square root.
"""

import hashlib
import itertools
import math
import struct
from collections.abc import Iterator

_LN2 = 0.6931471805599453
_ATANH_SERIES = tuple(2 / n for n in range(17, 0, -2))
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(11, -1, -1))


def log(x: float) -> float:
    mantissa, exponent = math.frexp(x)
    if mantissa < 0.7071:
        mantissa, exponent = mantissa * 2, exponent - 1
    ratio = (mantissa - 1) / (mantissa + 1)
    square, total = ratio * ratio, 0.0
    for coefficient in _ATANH_SERIES:
        total = total * square + coefficient
    return exponent * _LN2 + ratio * total


def exp(x: float) -> float:
    exponent = round(x / _LN2)
    rest, total = x - exponent * _LN2, 0.0
    for coefficient in _EXP_SERIES:
        total = total * rest + coefficient
    return math.ldexp(total, exponent)


class Stream:
    def __init__(self, key: str) -> None:
        self.uniform = _uniforms(key).__next__  # above 0 and below 1

    def normal(self) -> float:
        """A standard normal variate, by Marsaglia's polar method."""
        while True:
            x, y = 2 * self.uniform() - 1, 2 * self.uniform() - 1
            if (radius := x * x + y * y) < 1:
                return x * math.sqrt(-2 * log(radius) / radius)

    def log_gamma(self, shape: float) -> float:
        """The logarithm of a Gamma(shape) variate, which itself underflows for a small shape.

        Marsaglia and Tsang's method gives Gamma(shape + 1), and a power of a uniform brings that down.
        """
        base = shape + 2 / 3
        step = 1 / math.sqrt(9 * base)
        while True:
            x = self.normal()
            if (root := 1 + step * x) <= 0:
                continue
            cube, square, chance = root * root * root, x * x, self.uniform()
            if chance < 1 - 0.0331 * square * square or log(chance) < square / 2 + base * (1 - cube + log(cube)):
                return log(base * cube) + log(self.uniform()) / shape


def _uniforms(key: str) -> Iterator[float]:
    for block in itertools.count():
        for word in struct.unpack(">8Q", hashlib.sha512(f"{key} {block}".encode()).digest()):
            yield ((word >> 12) + 0.5) / 2**52
