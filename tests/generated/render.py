"""Writes a `Program` as source files, with awkward names and in one of many styles."""

import itertools
import re
import textwrap
from dataclasses import dataclass, field, replace

from tests.generated.choices import Chooser
from tests.generated.inputs import Inputs
from tests.generated.programs import CONSTRUCTS, FRAGMENTS

#: Names that generated code is likely to want for itself.
LOCALS = [
    "rngs",
    "features",
    "in_features",
    "nnx",
    "linear",
    "linears",
    "layer",
    "layers",
    "norm",
    "conv",
    "i",
    "j",
    "min",
    "max",
    "math",
    "größe",
    "NNXToLinen",
    "train",
    "eval",
    "model",
    "example",
]
ATTRIBUTES = [
    "linear",
    "linears",
    "norm",
    "conv",
    "dropout",
    "layers",
    "rngs",
    "in_features",
    "features",
    "train",
    "eval",
    "_hidden",
    "dense_0",
]
CLASSES = ["Block", "Linear", "Dense", "List", "Rngs", "Param", "_Private", "Größe", "LinenToNNX"]
LINEN_NAMES = ["out", "class", "0", "train", "two words", "layer.1", "linear", "Dense_9", "a#b", "*"]
FIELDS = {
    "width": ("int", None, ["features", "in_features", "out_features", "x", "train"]),
    "depth": ("int", "2", ["layers", "n", "eval", "linear"]),
    "flag": ("bool", "True", ["train", "train", "deterministic", "use_running_average", "eval"]),
    "sizes": ("Sequence[int]", "(4, 6)", ["linears", "shape", "inputs"]),
    "act": ("Callable", "nn.relu", ["norm", "activation", "nnx", "layer", "linear", "dropout", "rngs"]),
}
IMPORTS = {
    "import flax.linen as nn": "nn",
    "from flax import linen as nn": "nn",
    "from flax import linen": "linen",
    "import flax.linen": "flax.linen",
}
#: Code that has nothing to do with Linen, in a form that a formatter would change.
BYSTANDERS = [
    "def  untouched( a,b = 'nn.Dense(3)' ) :\n   return {  'a':a ,\n     \"b\" : b }   # as it was\n",
    "TABLE = [ 1,2 ,\\\n  3 ] ; NOTE = '''\nclass Net(nn.Module):\n\tpass  \n'''\n",
    "class Plain :\n def setup(self): self.param = 'é'\n",
]
CONFIGURATIONS = [
    "4",
    "6, 1",
    "4, 2, False",
    "6, 0, True, (4,)",
    "4, 2, False, (6, 4, 4), jnp.sin",
    "1, 1, True, ()",
]
#: Imported by the files that use them.
LIBRARIES = {
    **{
        name: f"import {name}"
        for name in "collections copy dataclasses inspect itertools json operator".split()
    },
    **{name: f"import {name}" for name in ("sys", "types")},
    "np": "import numpy as np",
}
HEADER = "import functools\nfrom collections.abc import Callable, Sequence\n\nimport jax\nimport jax.numpy as jnp\n"
ENTRY_POINTS = """
model = {}


def init(key, x, **inputs):
    return model.init({{"params": key, "dropout": key, "noise": key}}, x, True, **inputs)


def run(variables, x, train, key, **inputs):
    mutable = ["batch_stats", "moments", "intermediates"] if train else []
    rngs = None if key is None else {{"dropout": key, "noise": key}}
    return model.apply(variables, x, train, rngs=rngs, mutable=mutable, **inputs)
"""
#: A caller that shows the rank.
SMOKE_TEST = """

def smoke_test():
    return model.init(jax.random.key(0), jnp.ones({}), False)
"""
LOOKUPS = {
    "getattr": 'getattr(sys.modules[__name__], "{}")',
    "globals": 'globals()["{}"]',
    "members": 'dict(inspect.getmembers(sys.modules[__name__], inspect.isclass))["{}"]',
}
VARIABLES = {"a": "first", "b": "second", "c": "third", "i": "index"}
#: Words that stand for one fragment, wherever a construct repeats them.
SHORTHANDS = {
    **dict.fromkeys("WV", "width"),
    **dict.fromkeys("LM", "layer $<width>"),
    **dict.fromkeys("lm", "layer $<fixed-width>"),
    "w": "fixed-width",
    "K": "keeping-layer",
}
#: Fragments that are nested deeper take the plainest option, which has no slot of its own sort.
DEEPEST = 5
#: Stands for `>` in a filled slot, where it would end the slot round it.
GREATER = "\0"


@dataclass
class Source:
    files: dict[str, str]
    #: Text that the conversion must leave as it is.
    kept: list[str]
    class_count: int
    inputs: Inputs
    #: The label of each choice that the shrinker may undo.
    choices: dict[tuple[int, str], str]


@dataclass
class _Project:
    rank: int
    undone: frozenset[tuple[int, str]]
    names: set[str] = field(default_factory=set)
    kept: list[str] = field(default_factory=list)
    choices: dict[tuple[int, str], str] = field(default_factory=dict)
    minds_dtypes: bool = False

    def chooser(self, seed):
        return Chooser(seed, self.undone, self.choices)


@dataclass(frozen=True)
class _Scope:
    """What the text at some place can refer to."""

    words: dict[str, str]
    variables: set[str]
    #: The variables of the loops round it, which make its Linen names unique.
    indices: tuple[str, ...] = ()
    depth: int = 0


@dataclass
class _Class:
    """One class while it is written."""

    project: _Project
    name: str
    words: dict[str, str]
    attributes: set[str]
    sections: dict[str, list[str]] = field(default_factory=lambda: {"setup": [], "class": [], "file": []})
    is_compact: bool = False
    takes_extra: bool = False

    def steps(self, steps, scope):
        return "\n".join(self.step(step, replace(scope, variables=set(scope.variables))) for step in steps)

    def step(self, step, scope):
        construct, choose = CONSTRUCTS[step.construct], self.project.chooser(step.seed)
        for tag, word in (("child", "Child"), ("held", "h")):
            if tag in construct.tags and not scope.words.get(word):  # shrinking took it away
                return "pass"
        self.is_compact |= "plain" not in construct.tags
        self.project.minds_dtypes |= "dtypes" in construct.tags
        return self.commented(self.expand(construct, choose, replace(scope, depth=0), step.body), choose)

    def fragment(self, sort, argument, choose, scope):
        options = [
            name
            for name, fragment in FRAGMENTS[sort].items()
            if fragment.suits(self.project.rank) and ("held" not in fragment.tags or scope.words.get("h"))
            for _ in range(int(fragment.option("weight", 1)))
        ]
        name = choose.one_of("", options if scope.depth < DEEPEST else options[:1], label=sort)
        inner = replace(scope, words=scope.words | {"it": argument}, depth=scope.depth + 1)
        return self.expand(FRAGMENTS[sort][name], choose, inner)

    def new_words(self, construct, choose, scope):
        used, words = set(re.findall(r"\$([A-Za-z]+)", construct.text)), {}
        for key in filter(used.__contains__, VARIABLES):
            words[key] = choose.name(key, VARIABLES[key], LOCALS, scope.variables)
        if holds := construct.option("holds"):
            words |= {"h": choose.name("h", "state", LOCALS, scope.variables), "type": holds}
        for key in filter(used.__contains__, ("Extra", "Other")):
            words[key] = choose.name(key, "Part", CLASSES, self.project.names)
        for key in filter(used.__contains__, "pq"):
            if f"def ${key}" in construct.sections.get("file", ""):
                words[key] = choose.name(key, "helper", ["_helper", "build"], self.project.names)
            else:
                words[key] = choose.name(key, "part", ATTRIBUTES, self.attributes)
        if used & {"name", "N"}:
            name = choose.name("name", "piece", LINEN_NAMES, self.attributes)
            indices = (*scope.indices, *([words["i"]] if "loop" in construct.tags else []))
            words["name"] = f'f"{name}_{"_".join(f"{{{i}}}" for i in indices)}"' if indices else f'"{name}"'
            words["N"] = f", name={words['name']}" if "N" in used and choose.chance("N", 0.5) else ""
        return words

    def expand(self, construct, choose, scope, body=()):
        """The construct's own lines. Those of its other sections are added to the class."""
        words = scope.words | self.new_words(construct, choose, scope)
        indices = (*scope.indices, *([words["i"]] if "loop" in construct.tags else []))
        scope, slots = replace(scope, words=words, indices=indices), itertools.count()

        def fill_slots(text, choose, scope, numbers):
            # Innermost first, as a slot's argument may hold another.
            while match := re.search(r"\$<([\w-]+) ?((?:(?!\$<)[^>])*)>", text):
                filling = self.fragment(match[1], match[2], choose.within(next(numbers)), scope)
                text = _splice(text, match, filling.replace(">", GREATER))
            return text

        def fill(template, scope):
            def word(match):
                key = match[1]
                if key not in SHORTHANDS:
                    return words[key]
                if key not in filled:
                    filled[key] = fill_slots(
                        f"$<{SHORTHANDS[key]}>", choose.within(key), scope, itertools.count()
                    )
                return filled[key]

            text = fill_slots(re.sub(r"\$(?!BODY)([A-Za-z]+)", word, template), choose, scope, slots)
            if match := re.search(r"\$BODY", text):
                text = _splice(text, match, self.steps(body, scope) or "pass")
            return text

        filled, texts = {}, {}
        for section, template in construct.sections.items():
            # Other sections cannot see the holder, unless they make it.
            sees_holder = section == "call" or "$h =" in template
            texts[section] = fill(template, scope if sees_holder else replace(scope, words=words | {"h": ""}))
        for section in texts.keys() - {"call"}:
            self.sections[section].append(texts[section])
        return texts["call"]

    def commented(self, text, choose):
        place = choose.rarely("comment", 0.3, ["above", "apart", "beside"])
        if not place:
            return text
        comment = f"# remark {len(self.project.kept)}."
        self.project.kept.append(comment)
        first, newline, rest = text.partition("\n")
        if place == "beside":
            return f"{first}  {comment}{newline}{rest}"
        return "\n" * (place == "apart") + f"{comment}\n{text}"


def _splice(text, match, filling):
    """Puts the filling in place of the match, with the indent of that line."""
    margin = re.match(" *", text[text.rfind("\n", 0, match.start()) + 1 :])[0]
    return text[: match.start()] + textwrap.indent(filling, margin).removeprefix(margin) + text[match.end() :]


def _indent(text):
    return textwrap.indent(text, "    ")


def _write_class(spec, base, project):
    """The text of a class with its helpers, and its `_Class`."""
    choose = project.chooser(spec.seed)
    name = choose.name("class", "Net", CLASSES, project.names)
    extends = spec.extends and base is not None
    attributes = base.attributes if extends else set()
    if extends:
        words = dict(base.words)
    else:
        words = {key: choose.name(key, key, FIELDS[key][2], attributes) for key in FIELDS}
    variables = {"extra"}
    x = words["x"] = choose.name("x", "x", ["inputs", "features", "layer"], variables)
    train = words["train"] = choose.name("train", "train", ["training", "rngs", "deterministic"], variables)
    words["Child"] = base.name if base else ""
    written = _Class(project, name, words, attributes, takes_extra=choose.chance("optional", 0.1))
    call = written.steps(spec.steps, _Scope(words, variables))
    if extends:
        call = f"{x} = super().__call__({x}, {train})\n{call}"
    signature = choose.one_of("signature", [f"{x}, {train}", f"{x}: jax.Array, {train}: bool = False"])
    if written.takes_extra:
        signature += ", extra=None"
        call = (
            written.fragment("join", "extra", choose.within("join"), _Scope(words, variables)) + f"\n{call}"
        )
    setup = written.sections["setup"]
    members = ['"""What it does."""'] if choose.chance("docstring", 0.3) else []
    if extends:
        setup = setup and ["super().setup()", *setup]
    else:
        fields = (
            f"{words[key]}: {kind}" + (f" = {value}" if value else "")
            for key, (kind, value, _) in FIELDS.items()
        )
        members.append("\n".join(fields))
    if setup:
        members.append("def setup(self):\n" + _indent("\n".join(setup)))
    decorator = "@nn.compact\n" if written.is_compact else ""
    members.append(
        f"{decorator}def __call__(self, {signature}):\n" + _indent(f"{call}\nreturn {x}".strip("\n"))
    )
    text = f"class {name}({base.name if extends else 'nn.Module'}):\n"
    text += _indent("\n\n".join(members + written.sections["class"]))
    return "\n\n\n".join([*written.sections["file"], text]).replace(GREATER, ">") + "\n\n", written


def _entry_points(name, inputs, choose):
    lookup = choose.rarely("lookup", 0.03, LOOKUPS, "lookup-of-model")
    fields = choose.one_of("fields", CONFIGURATIONS)
    text = ENTRY_POINTS.format(f"{LOOKUPS.get(lookup, '{}').format(name)}({fields})")
    return text + (SMOKE_TEST.format(inputs.shape) if choose.chance("shown", 0.2) else "")


def render(program):
    project = _Project(program.rank, program.undone)
    choose = project.chooser(program.format_seed)
    statement = choose.one_of("import", IMPORTS)
    indent, quote = choose.one_of("indent", ["    ", "  ", "  ", "\t"]), choose.one_of("quote", ['"', "'"])
    newline = "\r\n" if choose.chance("newline", 0.1) else "\n"
    future = "from __future__ import annotations\n\n" if choose.chance("future", 0.2) else ""

    def styled(text):
        text = re.sub(r"^(    )+", lambda match: indent * (len(match[0]) // 4), text, flags=re.M)
        return re.sub(r"(?<!\.)\bnn\b", IMPORTS[statement], text).replace('"', quote)

    def file(text, imports=""):
        used = "".join(f"{line}\n" for name, line in LIBRARIES.items() if re.search(rf"\b{name}\.", text))
        return f"{future}{used}{HEADER}{statement}\n{imports}\nWIDTH = 6\n\n\n{text}".replace("\n", newline)

    texts, names, written, class_count = [], [], None, 0
    for at, spec in enumerate(program.classes):
        text, written = _write_class(spec, written, project)
        names.append(written.name)
        class_count += len(re.findall(r"^class \w+\(", text, flags=re.M))
        texts.append(styled(text))
        if bystander := choose.rarely(f"bystander {at}", 0.5, BYSTANDERS):
            project.kept.append(bystander)
            texts[-1] += f"\n{bystander}\n"
    files, imports = {}, ""
    if len(texts) > 1 and choose.chance("files", 0.4):
        files["blocks.py"] = file(texts.pop(0).rstrip("\n") + "\n")
        imports = f"from blocks import {names[0]}\n"
    configure = project.chooser(program.config_seed).within("configuration")
    inputs = Inputs.choose(configure, program.rank, written.takes_extra, project.minds_dtypes)
    files["program.py"] = file(
        "\n".join(texts) + styled(_entry_points(names[-1], inputs, configure)), imports
    )
    if "bfloat16" in (inputs.precision or ""):  # a project that casts down names the dtype somewhere
        files["program.py"] += f"{newline * 2}HALF = jnp.bfloat16{newline}"
    kept = [text.replace("\n", newline) for text in project.kept]
    return Source(files, kept, class_count, inputs, project.choices)
