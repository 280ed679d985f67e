"""Turns NamedTuples whose methods are plain arithmetic into C++ structs, so that their rules are written once."""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

_TYPES = {"int": "Int", "float": "double"}
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "/",
    ast.Mod: "%",
    ast.LShift: "<<",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.And: "&&",
}


def to_struct(kind: type) -> str:
    """C++ rounds a negative quotient otherwise than Python, so nothing negative may be divided."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    return _Translator(vars(inspect.getmodule(kind))).statement(definition)


class _Translator:
    def __init__(self, constants: dict[str, Any]) -> None:
        self._constants = constants

    def statement(self, node: ast.stmt) -> str:
        match node:
            case ast.Expr(ast.Constant(str())):  # A docstring.
                return ""
            case ast.ClassDef(name=name, body=body):
                return f"struct {name} {self._block(body)};\n"
            case ast.AnnAssign(ast.Name(name), annotation, None):
                return f"{_type(annotation)} {name};\n"
            case ast.FunctionDef(name, ast.arguments(args=[_, *arguments]), body, [], returns):
                listed = ", ".join(f"[[maybe_unused]] {_type(each.annotation)} {each.arg}" for each in arguments)
                return f"{_type(returns)} {name}({listed}) const {self._block(body)}\n"
            case ast.Assign([ast.Name(name)], value):
                return f"const auto {name} = {self.expression(value)};\n"
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
                return "".join(self.statement(ast.Assign([n], v)) for n, v in zip(names, values, strict=True))
            case ast.Return(ast.expr() as value):
                return f"return {self.expression(value)};\n"
            case ast.If(test, body, []):
                return f"if ({self.expression(test)}) {self._block(body)}\n"
            case ast.For(ast.Name(i), ast.Call(ast.Name("range"), [start, stop, step]), body, []) if _is_down(step):
                bounds = f"Int {i} = {self.expression(start)}; {i} > {self._operand(stop)}; {i}--"
                return f"for ({bounds}) {self._block(body)}\n"
        raise NotImplementedError(f"there is no C++ for the statement `{ast.unparse(node)}`")

    def expression(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return str(number)
            case ast.Name(name):
                return str(self._constants[name]) if name.isupper() else name
            case ast.Attribute(ast.Name(owner), name):
                return f"{'this->' if owner == 'self' else f'{owner}.'}{name}"
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) | ast.BoolOp(op, [left, right]):
                return f"{self._operand(left)} {_OPERATORS[type(op)]} {self._operand(right)}"
            case ast.IfExp(test, body, otherwise):
                return f"{self._operand(test)} ? {self._operand(body)} : {self._operand(otherwise)}"
            case ast.Call(function, arguments, []):
                name, listed = self.expression(function), ", ".join(map(self.expression, arguments))
                return f"{name}{{{listed}}}" if name[0].isupper() else f"{_TYPES.get(name, name)}({listed})"
        raise NotImplementedError(f"there is no C++ for the expression `{ast.unparse(node)}`")

    def _operand(self, node: ast.expr) -> str:
        is_compound = isinstance(node, ast.BinOp | ast.BoolOp | ast.Compare | ast.IfExp)
        return f"({self.expression(node)})" if is_compound else self.expression(node)

    def _block(self, body: Iterable[ast.stmt]) -> str:
        return "{\n" + textwrap.indent("".join(map(self.statement, body)), "  ") + "}"


def _type(annotation: ast.expr | None) -> str:
    name = ast.unparse(annotation) if annotation else "void"
    return _TYPES.get(name, name)


def _is_down(step: ast.expr) -> bool:
    return ast.unparse(step) == "-1"
