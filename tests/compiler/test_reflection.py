"""Code that reaches a class without naming it gets the adapter, or the class stays Linen."""

import jax
import pytest

from tests.compiler.harness import converted, imported
from tests.runtime.parity import data

NET = """\
from flax import linen as nn


class Base(nn.Module):
    pass


class Net(Base):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x)
"""
OTHER = NET.replace("Net(Base)", "Other(nn.Module)").replace("class Base(nn.Module):\n    pass\n\n\n", "")
IMPORTS = "import functools, importlib, inspect, operator, pkgutil, pydoc, sys\n"
FILES = {"zoo/__init__.py": "", "zoo/nets.py": NET, "other.py": OTHER}
IS_MODEL = 'isinstance(c, type) and issubclass(c, nn.Module) and c.__name__ == "Net"'

#: Code for a function `find(name)` that returns the class, after `from zoo import nets`.
LOOK_UPS = {
    "getmembers": f"return next(c for _, c in inspect.getmembers(nets) if {IS_MODEL})",
    "values": f"return next(c for c in vars(nets).values() if {IS_MODEL})",
    "items": "return {k.lower(): c for k, c in nets.__dict__.items()}[name.lower()]",
    "renamed-getmembers": "from inspect import getmembers as members\nreturn dict(members(nets))[name]",
    "keyword": "return dict(inspect.getmembers(object=nets))[name]",
    "plugins": "from tools import plugins\nreturn plugins()[name]",
    "vars": "return vars(nets)[name]",
    "dict-get": "return nets.__dict__.get(name)",
    "kept-dict": "table = dict(vars(nets))\nreturn table[name]",
    "dir": f"return next(c for c in (getattr(nets, n) for n in dir(nets)) if {IS_MODEL})",
    "loaded-module": 'return getattr(sys.modules["zoo.nets"], "Net")',
    "loaded-attribute": 'return sys.modules.get("zoo.nets").Net',
    "import-module": 'return getattr(importlib.import_module("zoo." + "nets"), name)',
    "top-package": 'return getattr(__import__("zoo.nets").nets, name)',
    "attrgetter": "return operator.attrgetter(name)(nets)",
    "kept-attrgetter": 'import zoo\nget = operator.attrgetter("nets." + name)\nreturn get(zoo)',
    "reduce": 'import zoo\nreturn functools.reduce(getattr, ["nets", name], zoo)',
    "walk": 'import zoo\nfound = zoo\nfor part in ("nets", name):\n    found = getattr(found, part)\nreturn found',
    "locate": 'return pydoc.locate(f"zoo.nets.{name}")',
    "resolve-name": 'return pkgutil.resolve_name("zoo.nets:" + name)',
    "several-modules": "for module in (sys, nets):\n    if hasattr(module, name):\n        return getattr(module, name)",
    "kept-module": "class Zoo:\n    def __init__(self):\n        self.home = nets\nreturn getattr(Zoo().home, name)",
    "renamed-import": 'from importlib import import_module as load\nreturn load(".nets", "zoo").__dict__[name]',
    "module-of-class": "return getattr(sys.modules[nets.Base.__module__], name)",
    "merged-dicts": "return {**vars(sys), **vars(nets)}[name]",
    "table-of-modules": 'homes = {"nets": nets}\nreturn getattr(homes["nets"], name.strip())',
    "helper": "from tools import pick\nreturn pick(nets, name)",
    "loader": 'from tools import load\nreturn load("zoo.nets", name)',
}
LISTINGS = {
    "origin": "return next(c for n in [name] if (c := getattr(nets, n)).__module__ == nets.__name__)",
    "subclasses": "return nets.Base.__subclasses__()[0]",
    "subclasses-in-helper": "from tools import below\nreturn below(nets.Base)[0]",
    "eval": 'return eval("nets." + name)',
    "eval-literal": 'return eval("nets.Net")',
    "eval-namespace": "return eval(name, vars(nets))",
    "exec": 'scope = {}\nexec(f"from zoo.nets import {name} as found", scope)\nreturn scope["found"]',
    "methodcaller": "return lambda: operator.methodcaller(name)(nets)",
    "all-values": "return next(c for c in map(vars(nets).get, [name]))",
    "mapped": "return next(map(getattr, [nets], [name]))",
    "unbound-subclasses": "return type.__subclasses__(nets.Base)[0]",
    "subclasses-of-variable": "for base in [nets.Base]:\n    return base.__subclasses__()[0]",
    "eval-of-argument": "from tools import run\nreturn run(name, vars(nets))",
    "eval-of-local-import": "from zoo.nets import Net\nreturn eval(name)",
    "eval-in-closure": "return (lambda: eval(compile('nets.' + name, 'x', 'eval')))()",
}
UNRELATED = {
    "functions": "inspect.getmembers(nets, inspect.isfunction)",
    "object": "inspect.getmembers(name), vars(find), dir(nets)",
    "arithmetic": 'eval("1 + 2"), eval(f"nn.{\'relu\' * bool(name)}"), eval("len" * bool(name), {})',
    "other-base": "Exception.__subclasses__()",
    "library": 'inspect.getmembers(importlib.import_module("json"))',
}
TOOLS = """\
import importlib
import inspect


def pick(module, name):
    return getattr(module, name)


def load(module, name):
    return getattr(importlib.import_module(module), name)


def run(code, names):
    return eval(code, names)


def below(cls):
    return [each for sub in cls.__subclasses__() for each in (sub, *below(sub))]


def plugins(names=("nets",)):
    modules = [importlib.import_module(f"zoo.{name}") for name in names]
    return {name: cls for module in modules for name, cls in inspect.getmembers(module, inspect.isclass)}
"""


def project(body):
    find = "def find(name):\n    " + body.replace("\n", "\n    ")
    program = f"{IMPORTS}\nfrom flax import linen as nn\n\nfrom zoo import nets\n\n\n{find}\n"
    tools = [
        part for part in TOOLS.split("\n\n\n") if part.split()[1].partition("(")[0] in body + "importlib"
    ]
    return FILES | {"program.py": program, "tools.py": "\n\n\n".join(tools) + "\n"}


def outcomes_of_working(files):
    result, outputs = converted(files), []
    for version in (files, result.files):
        with imported(version) as program:
            run = program.find("Net")().init_with_output
            outputs.append(jax.eval_shape(run, jax.random.key(0), data(2, 3)))
    assert outputs[0] == outputs[1]
    assert converted(result.files).files == result.files
    return result.outcomes


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_look_up_gets_the_adapter(name):
    assert set(outcomes_of_working(project(LOOK_UPS[name])).values()) == {"native"}


@pytest.mark.parametrize("name", LISTINGS)
def test_only_the_classes_in_reach_stay_linen(name):
    outcomes = outcomes_of_working(project(LISTINGS[name]))
    assert (outcomes["Net"], outcomes["Other"]) == ("wrapped", "native")


@pytest.mark.parametrize("name", UNRELATED)
def test_unrelated_reflection_holds_nothing_back(name):
    assert set(outcomes_of_working(project(f"{UNRELATED[name]}\nreturn nets.Net")).values()) == {"native"}


HOLDER = NET.replace("\n", "\n    ").replace("\n    ", "\n\n\nclass Zoo:\n    ", 1).rstrip() + "\n"
OWN_FILE = {
    "globals": (NET, "globals()[name]", "native"),
    "globals-get": (NET, "globals().get(name)", "native"),
    "own-module": (NET, 'getattr(sys.modules[__name__], "Net")', "native"),
    "values": (NET, f"next(c for c in globals().values() if {IS_MODEL})", "native"),
    "eval": (NET, "eval(name)", "wrapped"),
    "all-modules": (
        NET.replace("(Base)", "(nn.Module)"),
        "[c for c in nn.Module.__subclasses__() if c is Net][0]",
        "wrapped",
    ),
    "in-a-parent": (
        NET + "\n\nclass Top(nn.Module):\n    kind: str\n\n    @nn.compact\n    def __call__(self, x):\n"
        "        return nn.Dense(3)(getattr(sys.modules[__name__], self.kind)()(x))\n",
        "functools.partial(Top, name)",
        "native",
    ),
    "in-a-parents-helper": (
        NET + "\n\ndef pick(kind):\n    return globals()[kind]\n\n\nclass Top(nn.Module):\n    kind: str\n\n"
        "    @nn.compact\n    def __call__(self, x):\n        return nn.Dense(3)(pick(self.kind)()(x))\n",
        "functools.partial(Top, name)",
        "native",
    ),
    "in-a-parents-setup": (
        NET
        + "\n\ndef pick(kind):\n    return getattr(sys.modules[__name__], kind)()\n\n\nclass Top(nn.Module):\n"
        "    kind: str\n\n    def setup(self):\n        self.net = pick(self.kind)\n\n"
        "    def __call__(self, x):\n        return self.net(x)\n",
        "functools.partial(Top, name)",
        "native",
    ),
    "class-method": (
        NET.replace("pass", "@classmethod\n    def kinds(cls):\n        return cls.__subclasses__()"),
        "Base.kinds()[0]",
        "wrapped",
    ),
    "locals": (NET + "\n\nALL = dict(locals())\n", "ALL[name]", "native"),
    "class-as-namespace": (HOLDER, "getattr(Zoo, name)", "native"),
    "registering-mixin": (
        NET.replace("class Net(Base)", "class Net(Known, nn.Module)").replace(
            "class Base(nn.Module):\n    pass",
            "class Known:\n    all = {}\n\n    def __init_subclass__(cls):\n"
            "        super().__init_subclass__()\n        Known.all[cls.__name__] = cls",
        ),
        "Known.all[name]",
        "wrapped",
    ),
}


@pytest.mark.parametrize("name", OWN_FILE)
def test_reflection_on_its_own_file(name):
    source, found, outcome = OWN_FILE[name]
    outcomes = outcomes_of_working(
        {"program.py": f"{IMPORTS}{source}\n\ndef find(name):\n    return {found}\n"}
    )
    assert outcomes.get("Net", outcomes.get("Zoo.Net")) == outcome


def test_a_lazy_export_gets_the_adapter():
    lazy = "import importlib\n\n\ndef __getattr__(name):\n"
    lazy += '    return getattr(importlib.import_module("zoo.nets"), name)\n'
    program = "from zoo import Net\n\n\ndef find(name):\n    return Net\n"
    assert outcomes_of_working(FILES | {"zoo/__init__.py": lazy, "program.py": program})["Net"] == "native"


def test_a_shared_loader_does_not_come_to_need_jax():
    others = {f"torch_{n}.py": "import torch\nfrom tools import load\n" for n in range(4)}
    files = FILES | others | {"tools.py": TOOLS.partition("\n\n\ndef run")[0] + "\n"}
    assert converted(files).files["tools.py"] == files["tools.py"]
