"""Arithmetic on variables, as text. It is parsed into a tree and walked; nothing is handed to Python to run."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, suggest

_MOST_CHARACTERS, _MOST_DEPTH = 2000, 100
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.power,
    ast.Mod: np.mod, ast.FloorDiv: np.floor_divide, ast.USub: np.negative, ast.UAdd: np.positive,
    ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal,
    ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.And: np.logical_and, ast.Or: np.logical_or, ast.Not: np.logical_not,
}  # fmt: skip
_UNARY = "abs sqrt exp expm1 log log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh sign floor ceil"
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), 1) for name in [*_UNARY.split(), "radians", "degrees", "isnan"]},
    **{name: (getattr(np, name), 2) for name in ("arctan2", "hypot", "minimum", "maximum")},
    "clip": (lambda x, low, high: np.minimum(np.maximum(x, low), high), 3),
    "where": (xr.where, 3),
}
_CONSTANTS = {"pi": math.pi, "nan": math.nan}


@functools.lru_cache(maxsize=256)
def parse(text: str) -> ast.expr:
    """The tree of an expression that holds only what `evaluate` knows."""
    if len(text) > _MOST_CHARACTERS:
        raise ConfigError(f"an expression has at most {_MOST_CHARACTERS} characters", hint="name parts of it")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        hint = "write it like sqrt(u**2 + v**2); quote a name that has other characters: 'wind speed' * 2"
        raise ConfigError(f"'{text}' is not an expression", hint=hint) from error
    _check(tree, 0)
    return tree


def evaluate(node: ast.expr, variables: Mapping[str, xr.Variable]) -> Any:
    """The value in float64, or flags. Variables broadcast by the names of their axes."""

    def value(child: ast.expr) -> Any:
        return evaluate(child, variables)

    def number(child: ast.expr) -> Any:
        return value(child).astype(np.float64, copy=False)

    match node:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            if name in variables:
                if variables[name].dtype.kind not in "biuf":
                    raise ConfigError(f"'{name}' does not hold real numbers")
                return variables[name]
            if name in _CONSTANTS:
                return xr.Variable((), _CONSTANTS[name])
            raise ConfigError(f"there is no variable '{name}'", hint=suggest(name, variables, "variables"))
        case ast.Constant(value=int(literal) | float(literal)):
            return xr.Variable((), float(literal))
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](number(node.operand))
        case ast.BinOp():
            return _OPERATORS[type(node.op)](number(node.left), number(node.right))
        case ast.BoolOp():
            return functools.reduce(_OPERATORS[type(node.op)], map(value, node.values))
        case ast.Compare():
            sides = [value(side) for side in (node.left, *node.comparators)]
            # In the data's own precision, so that a stored 0.1 equals the 0.1 that is written.
            narrow = any(side.dtype == np.float32 for side in sides)
            sides = [side.astype(np.float32) if narrow and not side.ndim else side for side in sides]
            tests = [_OPERATORS[type(op)](a, b) for op, a, b in zip(node.ops, sides, sides[1:], strict=False)]
            return functools.reduce(np.logical_and, tests)
    assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    return _FUNCTIONS[node.func.id][0](*map(number, node.args))


def _check(node: ast.expr, depth: int) -> None:
    if depth > _MOST_DEPTH:
        raise ConfigError(f"an expression nests at most {_MOST_DEPTH} deep", hint="name parts of it")
    children: list[ast.expr] = []
    match node:
        case ast.Name() | ast.Constant(value=str() | float()):
            pass
        case ast.Constant(value=int(literal)) if abs(literal) < 10**308:
            pass
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            children = [node.operand]
        case ast.BinOp() if type(node.op) in _OPERATORS:
            children = [node.left, node.right]
        case ast.BoolOp():
            children = node.values
        case ast.Compare() if all(type(op) in _OPERATORS for op in node.ops):
            children = [node.left, *node.comparators]
        case ast.Call(func=ast.Name(id=name), keywords=[]):
            if name not in _FUNCTIONS:
                raise ConfigError(f"there is no function '{name}'", hint=suggest(name, _FUNCTIONS, "functions"))
            if len(node.args) != _FUNCTIONS[name][1]:
                raise ConfigError(f"{name} takes {_FUNCTIONS[name][1]} values, not {len(node.args)}")
            children = node.args
        case _:
            hint = "use + - * / ** % //, comparisons, and, or, not, and functions; for more, write a Transform"
            raise ConfigError(f"'{ast.unparse(node)}' is not arithmetic", hint=hint)
    for child in children:
        _check(child, depth + 1)
