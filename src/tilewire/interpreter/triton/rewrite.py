"""Turns a `@triton.jit` function into a Python function that means what the compiler takes it to mean."""

import ast
import types
from collections.abc import Callable, Mapping
from typing import Any

from triton.runtime.jit import JITFunction

from tilewire.interpreter.core.sites import SCOPE


def _call(helper: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(helper, ast.Load()), list(args), [])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """A number becomes a run-time value once it is assigned to a plain variable."""
        self.generic_visit(node)
        unpacks = isinstance(node.targets[0], ast.Tuple)
        node.value = _call("_tw_variables" if unpacks else "_tw_variable", node.value)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        """So does a loop's counter, unless the loop is unrolled."""
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).split(".")[-1] == "range":
            node.iter.func = ast.Name("_tw_range", ast.Load())
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """A function may have been imported or passed before the interpreter replaced it."""
        self.generic_visit(node)
        node.func = ast.copy_location(_call("_tw_callee", node.func), node.func)
        return node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        """Only a scalar can choose a branch."""
        self.generic_visit(node)
        node.test = ast.copy_location(_call("_tw_condition", node.test), node.test)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return self.visit_If(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = ast.copy_location(_call("_tw_holds", node.test), node.test)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.visit_If(node)
        name = f"_tw_loop_{node.lineno}"
        end_iteration = ast.Attribute(ast.Name(name, ast.Load()), "end_iteration", ast.Load())
        # A spin pauses here, and is reported at its condition.
        node.body.append(
            ast.copy_location(ast.Expr(ast.Call(end_iteration, [_call("locals")], [])), node.test)
        )
        scope = ast.withitem(_call("_tw_while"), ast.Name(name, ast.Store()))
        return ast.copy_location(ast.With([scope], [node]), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """`and` and `or` work element by element, and short-circuit only on constants."""
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, value) for value in node.values]
        return ast.copy_location(
            _call("_tw_logical", ast.Constant(isinstance(node.op, ast.Or)), *operands), node
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return (
            ast.copy_location(_call("_tw_not", node.operand), node) if isinstance(node.op, ast.Not) else node
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        chain = ast.BoolOp(ast.And(), [ast.Compare(left, [op], [right]) for left, op, right in links])
        return self.visit_BoolOp(ast.copy_location(chain, node))


def _inner_code(code: types.CodeType, name: str) -> types.CodeType:
    return next(
        inner for inner in code.co_consts if isinstance(inner, types.CodeType) and inner.co_name == name
    )


def rewrite(kernel: JITFunction, helpers: Mapping[str, Any]) -> Callable[..., Any]:
    """The helpers reach the new function through its closure, which leaves the user's globals alone."""
    original = kernel.fn
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    cells |= {name: types.CellType(helper) for name, helper in helpers.items()}

    definition = _Rewriter().visit(ast.parse(kernel.src).body[0])
    decorator_lines = next(i for i, line in enumerate(kernel.raw_src) if line.lstrip().startswith("def "))
    module: Any = ast.parse(f"def {SCOPE}({', '.join(cells)}): pass")
    module.body[0].body = [definition]
    ast.increment_lineno(ast.fix_missing_locations(module), kernel.starting_line_number + decorator_lines - 1)

    code = compile(module, original.__code__.co_filename, "exec")
    code = _inner_code(_inner_code(code, SCOPE), definition.name)
    closure = tuple(cells[name] for name in code.co_freevars)
    function = types.FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function
