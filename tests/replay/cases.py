"""Steps that reach changing state by random routes, run with replay="auto" and with replay=False."""

import contextlib
import gc
import io
import logging
import random
import warnings
from pathlib import Path

import numpy as np
import torch

import ddpx
from ddpx import trace
from tests import harness
from tests.replay import toy

STEPS = 14
_HOLDERS = compile(Path(__file__).with_name("holders.py").read_text(), "<holders>", "exec")
# How to wrap a value V, the ways to read it from the holder H, and the ways to change it.
_ATTRIBUTE = (
    "H.value; getattr(H, 'val' + 'ue'); operator.attrgetter('value')(H)",
    "H.value = V; setattr(H, 'value', V)",
)
_LINKS = [
    *(
        (f"{name}(V)", *_ATTRIBUTE)
        for name in ["Slots", "Data", "Layer", "Intercepting", "in_module", "in_thread", "in_proxy"]
    ),
    ("types.SimpleNamespace(value=V)", *_ATTRIBUTE),
    ("with_value(lambda: 0, V)", *_ATTRIBUTE),
    ("Dotted(value=V)", *_ATTRIBUTE),
    (
        "Derived(V)",
        "H.get(); H.shown; H(); vars(H)['value']; H.__dict__.get('value'); next(H.items()); entered(H); "
        "copy.copy(H).value; matched(H); list(H.items())[0]; getattr(H, 'other', H.value); "
        "next(map(lambda each: each.value, [H])); next(map(operator.attrgetter('value'), [H]))",
        "H.value = V; vars(H).update(value=V); H.__dict__ = {'value': V}; H.other = H.value = V",
    ),
    (
        "Plain(V)",
        "H.get()",
        "H.get = in_closure(V); H.__class__ = type('New', (Plain,), {'get': lambda _, v=V: v}); H.value = V",
    ),
    ("Plain(V)", "H.cached", "H.value = V|vars(H).pop('cached', 0); H.cached = V"),
    ("Layer(V)", "H()", "H.value = V; H.register_forward_hook(in_closure(V) and (lambda *_, v=V: v))"),
    ("Fallback(V)", "H.value", "H.table['value'] = V; H.value = V; H.table = {'value': V}"),
    (
        "in_class(V)",
        "H.value; type(H).value",
        "type(H).value = Descriptor(V); vars(type(H).__base__)['value'].value = V",
    ),
    ("in_class_attribute(V)", "H.value", "H.value = V; type(H).__base__.value = staticmethod(V)"),
    (
        "[V, None]",
        "H[0]; H[-2]; H[:1][0]; first(*H); next(iter(H)); [each for each in H][0]; list(reversed(H))[1]; "
        "(H + [])[0]; tuple(H)[0]; next(zip(H))[0]; operator.itemgetter(0)(H); matched(H); H.copy().pop(0); "
        "next(itertools.chain(H)); next(enumerate(H))[1]; H.__getitem__(0); next(map(H.__getitem__, [0]))",
        "H[0] = V; H[:] = [V, None]; H.insert(0, V)|H.pop(1)",
    ),
    ("[V]", "H[-1]; H[len(H) - 1]; [*H].pop()", "H.append(V); H.extend([V]); H[-1] = V"),
    ("collections.deque([V], 2)", "H[-1]; list(H)[-1]", "H.append(V); H[-1] = V"),
    *(
        (
            f"{kind}(value=V)",
            "H['value']; H.get('value'); first(**H); {**H}['value']; dict(H)['value']; "
            "next(iter(H.values())); list(H.items())[0][1]; H.setdefault('value'); tried(H); "
            "matched(H); H.copy().pop('value')",
            "H['value'] = V; H.update(value=V); H.clear()|H.setdefault('value', V)",
        )
        for kind in ("dict", "collections.OrderedDict", "collections.UserDict")
    ),
    (
        "dict(value=V)",
        "tried(H); H.get('other', H['value']); H['other' if 'other' in H else 'value']",
        "H['other'] = V",
    ),
    (
        "collections.OrderedDict(a=V, b=V)",
        "next(iter(H.values()))",
        "H[list(H)[1]] = V|H.move_to_end(list(H)[0])",
    ),
    (
        "collections.defaultdict(None, {(1, 'a'): V})",
        "H[1, 'a']",
        "H[1, 'a'] = V; H.default_factory = in_closure(V)|H.clear()",
    ),
    ("collections.ChainMap({}, {'value': V})", "H['value']", "H['value'] = V; H.maps[1]['value'] = V"),
    ("types.MappingProxyType(kept.append({'value': V}) or kept[-1])", "H['value']; first(*H.values())", ""),
    ("(V, None)", "H[0]; first(*H)", ""),
    ("Pair(V, None)", "H.value; H._asdict()['value']", ""),
    ("in_closure(V)", "H()", "H.__closure__[0].cell_contents = V"),
    ("in_default(V)", "H()", "H.__defaults__ = (V,)"),
    ("in_keyword(V)", "H()", "H.__kwdefaults__['value'] = V"),
    ("in_globals(V)", "H()", "H.__globals__['value'] = V"),
    ("in_variable(V)", "H.get()", "H.set(V)"),
    ("in_cache(V)", "H()", "H.holder.value = V|H.cache_clear(); H.holder.value = V"),
    ("weakly(weakref.ref, V)", "H().value", "H().value = V"),
    ("functools.partial(first, value=V)", "H()", "H.keywords['value'] = V"),
    ("functools.partial(first, value=V)", "functools.partial(H)()", "H.keywords['value'] = V"),
    ("Plain(V).get", "H()", "H.__self__.value = V"),
    ("[V].__getitem__", "H(0)", "H.__self__[0] = V"),
    ("np.array([Plain(V)])", "H[0].value", "H[0] = Plain(V)"),
]
# The same for the number itself, which is a whole number from 1 to 5.
_LEAVES = [
    *[("V", "H", ""), ("float(V)", "H", "")] * 4,
    ("np.float64(V)", "H", ""),
    (
        "np.array([V, 0.0])",
        "H[0]; H.sum(); float(np.max(H)); H.tolist()[0]",
        "H[0] = V; H.fill(0)|H.put(0, V)",
    ),
    ("torch.tensor([V * 1.0])", "H.item(); float(H[0])", "H.fill_(V); H.numpy()[0] = V"),
    ("torch.tensor(V * 1.0).to(device)", "H", "H.copy_(torch.tensor(V * 1.0))"),
    ("[0] * V", "len(H); H.count(0); sum(1 for _ in H)", "H[:] = [0] * V"),
    ("[V, 0]", "sum(H); max(H); sorted(H)[1]; heapq.nlargest(1, H)[0]", "H[0] = V"),
    ("{V}", "min(H); (2 if 1 in H else 3)", "H.clear()|H.add(V)"),
    ("str(V)", "int(H); len(H * int(H))", ""),
    ("bytearray([V])", "H[0]", "H[0] = V"),
    ("enum.IntEnum('Choice', {'it': V}).it", "H.value; int(H)", ""),
    ("itertools.cycle([1, 1, 1, 1, 1, 1, 1, V])", "next(H)", ""),
    ("random.Random(V)", "(1 + (H.random() < 0.15))", ""),
    ("os.environ.update(DDPX_CASE=str(V)) or 'DDPX_CASE'", "int(os.environ[H])", "os.environ[H] = str(V)"),
]
_USES = [
    *[
        "total.add_(x * n)",
        "total.add_(x / n - n)",
        "total.add_(x, alpha=float(n))",
        "total.add_(n * 0.5 * x)",
    ],
    *["total.mul_(1 / math.sqrt(n))", "total.add_(x if n > 2 else -x)", "total.add_(x * TABLE[int(n)])"],
    *[
        "total.add_(x * len(range(int(n))))",
        "total.add_(x.half() * (1 + n / 9999))",
        "total.add_(x ** float(n))",
    ],
    *[
        "log.append(n)",
        "log.append(x * n)",
        "log.append(f'{n}')",
        "log.append({'n': [n, x + 1]})",
        "print(n)",
    ],
    *[
        "state.last = n",
        "state.last = x * n",
        "state.last = state.last + n",
        "state.count += 1",
        "result = n",
    ],
    *["result = (x + n, Plain(n))", "result = torch.tensor(float(n), device=device)", "total.add_(x * step)"],
    *["total.add_(x * (step % 7 == 6))", "counts[int(n)] += 1", "recent.append(n)", "result = len(log) % 2"],
    *["n > 2 and warnings.warn('large')", "result = 1 // (int(n) - 5)", "total.add_(torch.rand_like(x) * n)"],
    *["total.add_(x * (torch.rand([]) < 0.15))", "result = [each * n for each in recent]"],
]
_START = """
TABLE, total, log, state = [1, 2, 3, 5, 8, 13], torch.zeros(2).to(device), [], Plain(0)
counts, recent, state.last, state.count = collections.Counter(), collections.deque([1], 2), 0, 0
"""


def _pick(chance, options):
    return chance.choice(options.split("; "))


def generate(seed):
    """The source of a module with a function `run`, and what is to happen before some of the steps."""
    chance = random.Random(seed)
    links = [*chance.choices(_LINKS, k=chance.randint(1, 4)), chance.choice(_LEAVES)]
    paths = ["root"]
    for _, reads, _ in links:
        paths.append(_pick(chance, reads).replace("H", "\0").replace("\0", paths[-1]))

    def build(level):
        inner = str(chance.randint(1, 5))
        for make, *_ in reversed(links[level:]):
            inner = f"(lambda inner: {make.replace('V', 'inner')})({inner})"
        return inner

    def change():
        level = chance.choice([-1, *(i for i, link in enumerate(links) if link[2])] * 2 + [-1])
        if level < 0:
            return f"root = {build(0)}"
        statements = (
            _pick(chance, links[level][2]).replace("|", "; ").replace("V", "new").replace("H", "holder")
        )
        return f"holder = {paths[level]}; new = {build(level + 1)}; {statements}"

    body = [f"n = {paths[-1]}", "result = None", *chance.sample(_USES, chance.randint(1, 2))]
    if chance.random() < 0.15:
        body.insert(chance.choice([0, len(body)]), f"if step {chance.choice(['== 8', '> 6'])}: {change()}")
    is_given = chance.random() < 0.15
    head = "def run(x, step, root):" if is_given else "def run(x, step, _):\n    global root"
    source = "\n".join(
        [_START, f"root = {build(0)}", head, *(f"    {line}" for line in body), "    return result"]
    )
    steps = range(STEPS) if chance.random() < 0.15 else chance.sample(range(4, STEPS), chance.randint(1, 2))
    return source, {step: change() for step in steps}, is_given


def _plain(value):
    """With each value's type and bits."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), repr(value.tolist())
    if isinstance(value, list | tuple | dict):
        return type(value).__name__, [
            _plain(each) for each in (value.items() if isinstance(value, dict) else value)
        ]
    return _plain(vars(value)) if type(value).__name__ == "Plain" else repr(value)


class _Notices(logging.Handler):
    def emit(self, record):
        if "could not see" in record.getMessage() or "beyond what" in record.getMessage():
            raise AssertionError(record.getMessage())


def run(seed, replay, device, compile):
    """All that can be seen of the run, and how many of its calls were replayed."""
    source, changes, is_given = generate(seed)
    space, replays, seen = {"__name__": "case", "device": device}, [], []
    exec(_HOLDERS, space)
    exec(source, space)
    step, note = space["run"], lambda: replays.append(None)
    compiled = compile(lambda x, index, root: trace.on_replay(note) or step(x, index, root), replay=replay)
    torch.manual_seed(seed)
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for index in range(STEPS):
            x = torch.tensor([1.0, index + 0.1]).to(device)
            try:
                exec(changes.get(index, ""), space)
                seen.append(compiled(x, index, space["root"] if is_given else None))
            except (ZeroDivisionError, LookupError, AttributeError, TypeError) as error:
                seen.append(type(error))
    state = [space[name] for name in ("total", "log", "state", "counts")]
    ends = [list(space["recent"]), printed.getvalue(), [str(each.message) for each in said], torch.rand(1)]
    outcome = _plain([seen, state, ends])
    space.clear()  # Caches of classes would keep it, and its tensors, alive.
    return outcome, len(replays)


def compare(seeds, with_toy=False):
    """The seeds whose two runs differ, and how many cases had a replay."""
    logger, wrong, replayed = logging.getLogger("ddpx"), [], 0
    backend = ("cpu", toy.compile) if with_toy else (harness.init(), ddpx.compile)
    logger.handlers, logger.propagate = [_Notices()], False
    gc.collect()
    gc.freeze()  # So that a full collection after each case is quick.
    for seed in seeds:
        gc.collect()
        (expected, _), (actual, replays) = run(seed, False, *backend), run(seed, "auto", *backend)
        replayed += replays > 0
        if actual != expected:
            wrong.append(seed)
    return wrong, replayed


def compare_share(worker, seeds, workers, with_toy):
    return compare(seeds[worker::workers], with_toy)
