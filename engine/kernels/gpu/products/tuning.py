"""Chooses how to multiply by a weight, by judging and timing its candidates on the card."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import groupby

from torch import Tensor

from engine.kernels.experts import Routing
from engine.kernels.gpu import tuning
from engine.kernels.gpu.layers import gated_activation
from engine.kernels.gpu.products.candidates import candidates
from engine.kernels.gpu.products.stored import StoredWeight, store
from engine.kernels.gpu.products.tuned import Method, Methods, TunedProduct
from engine.kernels.interface import SILU, Kernels
from engine.kernels.quantized import Weight, layout_of
from engine.kernels.reference.products import PlainProduct, Product
from engine.kernels.reference.verification import Verdict, product_inputs, verify_product

# Runs a trial and reports its verdict under a name. Says whether what was tried may be used.
Accepts = Callable[[str, Callable[[], Verdict]], bool]
# All that a choice depends on, besides the card.
Case = tuple[object, ...]

# A timing takes turns among copies of a weight, until it has read several times the card's cache.
_TIMED_BYTES, _MOST_COPIES = 160 * 2**20, 32
# With few pairs, which leave most experts alone, it also takes turns among so many routings.
_ROUTINGS = 8


class ProductChooser:
    """Makes products. It tunes on the first weight of each layout and shape."""

    def __init__(self, kernels: Kernels, accepts: Accepts = lambda name, trial: True) -> None:
        self._kernels, self._accepts = kernels, accepts
        self._methods: dict[Case, Methods | None] = {}

    def __call__(self, weight: Weight, bias: Tensor | None, is_gated: bool) -> Product:
        plain, dtype = PlainProduct(weight, bias), self._kernels.dtype
        stored = store(weight, bias, dtype)
        case = layout_of(weight), stored.shape, bias is None, is_gated, dtype
        if case not in self._methods:
            tuner = _Tuner(case, stored, plain, is_gated, self._kernels)
            self._methods[case] = tuner.choose(self._accepts)
        return TunedProduct(stored, methods) if (methods := self._methods[case]) else plain


class _Tuner:
    def __init__(
        self,
        case: Case,
        weight: StoredWeight,
        plain: PlainProduct,
        is_gated: bool,
        kernels: Kernels,
    ) -> None:
        self._case, self._weight, self._reference = case, weight, plain
        self._is_gated, self._kernels = is_gated, kernels

    def choose(self, accepts: Accepts) -> Methods | None:
        """None if there is a number of rows for which no method is right."""
        methods: Methods = {}
        failed: set[str] = set()
        for rows, offered in candidates(self._weight, self._kernels.dtype).items():
            finalists: list[Method] = []
            # Each name has a verdict at every start, so one that fails is never lost from sight.
            for name, alike in groupby(offered, lambda method: method.name):
                if name in failed:
                    continue
                best = self._fastest(rows, list(alike))
                if accepts(name, partial(self._verify, rows, best)):
                    finalists.append(best)
                else:
                    failed.add(name)
            if not finalists:
                return None
            methods[rows] = self._fastest(rows, finalists)
        return methods

    def _fastest(self, rows: int, methods: list[Method]) -> Method:
        """The last, if none is right."""
        if len(methods) == 1:
            return methods[0]
        shape = self._weight.shape
        inputs = cache(partial(product_inputs, shape, rows, self._kernels))
        seeds = _ROUTINGS if len(shape) == 3 and rows < shape[0] else 1

        def trial(method: Method) -> tuple[Verdict, tuning.Launch]:
            products = [TunedProduct(copy, {rows: method}) for copy in self._copies]
            turns = range(max(len(products), seeds))
            steps = [(products[turn % len(products)], *inputs(turn % seeds)) for turn in turns]
            return self._verify(rows, method), lambda: [self._multiply(*step) for step in steps]

        return tuning.fastest((self._case, rows), methods, trial) or methods[-1]

    def _verify(self, rows: int, method: Method) -> Verdict:
        product = TunedProduct(self._weight, {rows: method})
        return verify_product(product, self._reference, rows, method.rounds_inputs, self._kernels)

    @cached_property
    def _copies(self) -> list[StoredWeight]:
        values = self._weight.values
        count = min(_TIMED_BYTES // values.nbytes, _MOST_COPIES)
        return [self._weight, *(self._weight._replace(values=values.clone()) for _ in range(count))]

    def _multiply(self, product: TunedProduct, x: Tensor, routing: Routing | None) -> Tensor:
        """As a layer would, so that a method pays for what it does not fuse."""
        if not self._is_gated:
            return product.multiply(x[:, None] if routing else x, routing)
        if (fused := product.multiply_gated(x, SILU, routing)) is not None:
            return fused
        spread = self._kernels.spread_to_experts(x, routing) if routing else x
        return gated_activation(product.multiply(spread, routing))
