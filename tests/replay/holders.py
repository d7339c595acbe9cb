"""Ways to hold a value, for generated steps. Each case runs this source anew, so its classes are its own."""

import collections
import contextvars
import copy  # noqa: F401
import dataclasses
import enum  # noqa: F401
import functools
import heapq  # noqa: F401
import itertools  # noqa: F401
import math  # noqa: F401
import operator  # noqa: F401
import os  # noqa: F401
import random  # noqa: F401
import threading
import types
import warnings  # noqa: F401
import weakref

import numpy as np  # noqa: F401
import torch


class Plain:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value

    def items(self):
        yield self.value

    @property
    def shown(self):
        return self.value

    @functools.cached_property
    def cached(self):
        return self.value

    def __call__(self):
        return self.value

    def __enter__(self):
        return self.value

    def __exit__(self, *_):
        return False


class Derived(Plain):
    def get(self):
        return super().get()


class Slots:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Fallback:
    def __init__(self, value):
        self.table = {"value": value}

    def __getattr__(self, name):
        if name not in self.table:
            raise AttributeError(name)
        return self.table[name]


class Intercepting(Plain):
    def __getattribute__(self, name):
        return object.__getattribute__(self, name)


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Descriptor(Plain):
    def __get__(self, instance, owner):
        return self.value


class Layer(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self):
        return self.value


@dataclasses.dataclass(slots=True)
class Data:
    value: object


class Pair(collections.namedtuple("Pair", "value other")):
    __slots__ = ()


kept = []


def with_value(holder, value):
    holder.value = value
    return holder


def in_class(value):
    return type("Derived", (type("Base", (), {"value": Descriptor(value)}),), {})()


def in_class_attribute(value):
    would_bind = isinstance(value, types.FunctionType | functools.partial)  # The latter from Python 3.14 on.
    unbound = staticmethod(value) if would_bind else value
    return type("Derived", (type("Base", (), {"value": unbound}),), {})()


def in_closure(value):
    return lambda: value


def in_default(value):
    return lambda value=value: value


def in_keyword(value):
    return lambda *, value=value: value


def in_globals(value):
    return eval("lambda: value", {"value": value})


def in_variable(value):
    (variable := contextvars.ContextVar("variable")).set(value)
    return variable


def in_cache(value):
    holder = Plain(value)
    (cached := functools.lru_cache(lambda: holder.value)).holder = holder
    return cached


def weakly(refer, value):
    kept.append(holder := Plain(value))
    return refer(holder)


def in_module(value):
    return with_value(types.ModuleType("made"), value)


def in_thread(value):
    return with_value(threading.local(), value)


def in_proxy(value):
    return weakly(weakref.proxy, value)


def first(*items, **named):
    return [*items, *named.values()][0]


def entered(manager):
    with manager as value:
        return value


def matched(holder):
    match holder:
        case {"value": value} | [value, *_] | Plain(value=value):
            return value


def tried(holder):
    try:
        return holder["other"]
    except KeyError:
        return holder["value"]
