"""Evaluates device selectors, which are CEL with Kubernetes' quantities and semantic versions."""

import operator
import re
import time
from collections.abc import Callable
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from muster.errors import InvalidInput
from muster.formats.kubernetes.dra.objects import SliceDevice
from muster.formats.kubernetes.objects import Json
from muster.formats.kubernetes.requests import exact_quantity

_DOMAINS = re.compile(r"""\[\s*['"]([^'"]+)['"]\s*\]""")
_SEMVER = re.compile(r"(\d+)\.(\d+)\.(\d+)(?:-([\w.-]+))?(?:\+[\w.-]+)?")
# Anyone who may write a claim writes a selector, and all jobs wait while it is evaluated.
_CPU_SECONDS, _CPU_SECONDS_A_DEVICE = 0.5, 0.001

_Value = dict[str, str]  # A quantity or a version, as CEL sees it. Equal ones are written alike.


class SelectorError(InvalidInput):
    pass


def subject(driver: str, device: SliceDevice) -> Json:
    """The `device` that selectors see."""
    attributes: dict[str, Json] = {}
    capacity: dict[str, Json] = {}
    for qualified, typed in device.attributes.items():
        domain, _, name = qualified.rpartition("/")
        for kind, value in typed.items():
            if kind.startswith("version"):
                value = [*map(_semver, value)] if kind == "versions" else _semver(value)
            attributes.setdefault(domain or driver, {})[name] = value
    for qualified, amount in device.capacity.items():
        domain, _, name = qualified.rpartition("/")
        capacity.setdefault(domain or driver, {})[name] = _quantity(str(amount.get("value", 0)))
    return {
        "driver": driver,
        "attributes": attributes,
        "capacity": capacity,
        "allowMultipleAllocations": device.allow_multiple_allocations,
    }


def amount(quantity: _Value) -> Fraction:
    """A selector can forge this map, and `Fraction` would work out any exponent in a text."""
    above, _, below = quantity["quantity"].partition("/")
    return Fraction(int(above), int(below or 1))


class _Selector:
    def __init__(self, expression: str) -> None:
        self._problem = ""
        self._domains: dict[str, Json] = {name: {} for name in _DOMAINS.findall(expression)}
        self._allowance = _CPU_SECONDS
        try:
            self._program = _environment().compile(expression)
        except RuntimeError as error:
            cause = re.sub(r"^.*?<input>:[\d:-]+ | \(in container.*", "", str(error).split("\n")[0])
            self._problem = f"is beyond the CEL that Muster knows: {cause}"

    def matches(self, device: Json) -> bool:
        if self._problem or self._allowance < 0:
            raise SelectorError(self._problem or "takes too long to evaluate")
        began = time.thread_time()
        result = self._evaluate(device)
        if not isinstance(result, bool):
            # To Kubernetes, a domain that a device lacks is an empty map, and yet is not `in` it.
            padded = device | {k: self._domains | device[k] for k in ("attributes", "capacity")}
            result = self._evaluate(padded)
        # One long pause may be the garbage collector's, so it takes two to use the allowance up.
        spent = min(time.thread_time() - began, _CPU_SECONDS / 1.5)
        self._allowance += _CPU_SECONDS_A_DEVICE - spent
        self._allowance = min(self._allowance, _CPU_SECONDS)
        if not isinstance(result, bool):
            raise SelectorError(f"fails: {re.sub('^[A-Z_]+: ', '', str(result))}")
        return result

    def _evaluate(self, device: Json) -> object:
        try:
            return self._program.eval(data={"device": device}).value()
        except (RuntimeError, MemoryError) as error:  # As after 10,000 turns of its loops.
            self._problem = f"is too costly to evaluate: {error}"
            raise SelectorError(self._problem) from None


_selector = lru_cache(maxsize=4096)(_Selector)


def matches(expressions: tuple[str, ...], device: Json) -> bool:
    """As in kube-scheduler, those after the first that is false are not evaluated."""
    for expression in expressions:
        try:
            if not _selector(expression).matches(device):
                return False
        except SelectorError as error:
            shown = " ".join(expression.split())
            shown = shown if len(shown) <= 120 else f"{shown[:117]}..."
            raise SelectorError(f"the selector `{shown}` {error}") from None
    return True


def _quantity(text: str) -> _Value:
    return {"quantity": str(exact_quantity(text))}


def _semver(text: str) -> _Value:
    if not _SEMVER.fullmatch(text):
        raise InvalidInput(f"{text} is not a semantic version.")
    return {"semver": text.partition("+")[0]}


def _order(value: _Value) -> Any:
    if "quantity" in value:
        return amount(value)
    numbers, _, prerelease = value["semver"].partition("-")
    words = [
        (0, int(word), "") if word.isdecimal() else (1, 0, word) for word in prerelease.split(".")
    ]
    return *map(int, numbers.split(".")), not prerelease, words


def _compare(first: _Value, second: _Value) -> int:
    return int(_order(first) > _order(second)) - int(_order(first) < _order(second))


def _sum(combine: Callable[[Fraction, Fraction], Fraction]) -> Callable[..., _Value]:
    def of(first: _Value, second: _Value | int) -> _Value:
        other = Fraction(second) if isinstance(second, int) else amount(second)
        return {"quantity": str(combine(amount(first), other))}

    return of


@cache
def _environment() -> Any:
    """Loaded only where a cluster has a selector to evaluate."""
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

    text, whole, truth, value = cel.Type.STRING, cel.Type.INT, cel.Type.BOOL, cel.Type.MAP
    functions: list[tuple[str, Any, list[list[Any]], Callable[..., Any]]] = [
        ("quantity", value, [[text]], _quantity),
        ("semver", value, [[text]], _semver),
        (".compareTo", whole, [[value, value]], _compare),
        (".isGreaterThan", truth, [[value, value]], lambda a, b: _compare(a, b) > 0),
        (".isLessThan", truth, [[value, value]], lambda a, b: _compare(a, b) < 0),
        (".add", value, [[value, value], [value, whole]], _sum(operator.add)),
        (".sub", value, [[value, value], [value, whole]], _sum(operator.sub)),
        (".isInteger", truth, [[value]], lambda a: amount(a).denominator == 1),
        (".asInteger", whole, [[value]], lambda a: int(a["quantity"])),
        (".asApproximateFloat", cel.Type.DOUBLE, [[value]], lambda a: float(amount(a))),
        (".major", whole, [[value]], lambda a: _order(a)[0]),
        (".minor", whole, [[value]], lambda a: _order(a)[1]),
        (".patch", whole, [[value]], lambda a: _order(a)[2]),
    ]
    declarations = [
        cel.FunctionDecl(
            name.lstrip("."),
            [
                cel.Overload(f"{name}{n}", result, parameters, name.startswith("."), body)
                for n, parameters in enumerate(overloads)
            ],
        )
        for name, result, overloads, body in functions
    ]
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    variables = {"device": cel.Type.DYN}
    return cel.NewEnv(variables=variables, extensions=extensions, functions=declarations)
