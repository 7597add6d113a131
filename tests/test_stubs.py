"""The extension's stubs name what the extension has, with the same parameters."""

import ast
import enum
import inspect
import re

import pytest
from support import ROOT

from gapless import _native

STUBS = sorted((ROOT / "src/gapless/_native").glob("*.pyi"))
SLOTS = {"__init__", "__call__", "__iter__", "__next__"}


def declared(body):
    """The public names in a stub's module or class, with their statements."""
    names = {}
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names[node.name] = node
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            names[(node.targets[0] if isinstance(node, ast.Assign) else node.target).id] = node
    return {name: node for name, node in names.items() if is_public(name)}


def is_public(name):
    return name in SLOTS or not name.startswith("_")


def present(owner):
    if isinstance(owner, enum.EnumType):
        return dict(owner.__members__)
    return {
        name: value
        for name, value in vars(owner).items()
        if is_public(name)
        and not inspect.ismodule(value)
        # nanobind gives a class without a constructor one that raises.
        and not (name == "__init__" and not hasattr(value, "__nb_signature__"))
    }


def parameters(function):
    """How a function can be called: the count by position alone, the names, and the defaults."""
    arguments = function.args
    named = [argument.arg for argument in (*arguments.args, *arguments.kwonlyargs)]
    unnamed = [argument for argument in arguments.posonlyargs if argument.arg != "self"]
    return len(unnamed), [name for name in named if name != "self"], len(arguments.defaults)


def bound_parameters(function):
    ((signature, _, _),) = function.__nb_signature__
    # Default values are placeholders such as \0, and a class that is not bound has its C++ name.
    source = re.sub(r"\\=?\d+", "...", signature).replace("::", ".")
    return parameters(ast.parse(f"{source}: ...").body[0])


def assert_true(body, owner):
    stub, real = declared(body), present(owner)
    assert stub.keys() == real.keys(), owner
    for name, node in stub.items():
        value, where = real[name], f"{owner.__name__}.{name}"
        if isinstance(node, ast.ClassDef):
            assert_true(node.body, value)
        elif isinstance(node, ast.FunctionDef):
            marks = {ast.unparse(decorator) for decorator in node.decorator_list}
            assert ("property" in marks) == isinstance(value, property), where
            if hasattr(value, "__nb_signature__"):
                assert parameters(node) == bound_parameters(value), where


@pytest.mark.parametrize("stub", STUBS, ids=lambda stub: stub.name)
def test_a_stub_matches_its_module(stub):
    module = _native if stub.stem == "__init__" else getattr(_native, stub.stem)
    assert_true(ast.parse(stub.read_text()).body, module)


def test_every_submodule_has_a_stub():
    submodules = {name for name, value in vars(_native).items() if inspect.ismodule(value)}
    assert {stub.stem for stub in STUBS} == {"__init__", *submodules}
