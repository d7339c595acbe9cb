"""Whose Python the observer follows."""

import importlib.util
import re
import sys
from pathlib import Path

import ddpx
from ddpx import trace
from ddpx.capture.observer.scopes import SCOPES, Scope, scope_of
from ddpx.optim import rules


def test_a_module_of_ddpx_declares_its_scope_or_has_its_packages():
    assert scope_of(vars(trace)) is scope_of(vars(rules)) is Scope.TRUSTED
    assert scope_of(vars(trace) | {"__name__": "ddpx.moved.elsewhere"}) is Scope.TRUSTED
    assert scope_of({"__name__": "ddpx.moved.elsewhere"}) is Scope.INHERITED
    assert scope_of({"__name__": "a_users_module"}) is Scope.OBSERVED


def test_every_declaration_names_a_scope():
    sources = "".join(file.read_text() for file in Path(ddpx.__file__).parent.rglob("*.py"))
    declared = set(re.findall(r"^__replay_scope__ = (.*)", sources, re.MULTILINE))
    assert declared == {f'"{scope.value}"' for scope in Scope}


def test_every_listed_module_of_torch_exists_and_none_of_ddpx_is_listed():
    assert not [name for name in SCOPES if name.startswith("ddpx.")]
    names = [name for name in SCOPES if name.startswith("torch.")]
    assert not [name for name in names if name not in sys.modules and not importlib.util.find_spec(name)]
