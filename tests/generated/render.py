"""Writes a `Program` as source files, with awkward names and in one of many styles."""

import random
import re
import textwrap
from dataclasses import dataclass, field

from tests.generated.programs import CONSTRUCTS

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
    "width": ("int", None, ["features", "in_features", "out_features"]),
    "depth": ("int", "2", ["layers", "n"]),
    "flag": ("bool", "True", ["train", "deterministic", "use_running_average", "eval"]),
    "sizes": ("Sequence[int]", "(4, 6)", ["linears", "shape"]),
    "act": ("Callable", "nn.relu", ["norm", "activation", "nnx", "layer", "linear", "dropout", "rngs"]),
}
LAYERS = [
    "nn.Dense({})",
    "nn.Dense({})",
    "nn.Dense(features={}, use_bias=False)",
    "nn.Conv({}, (3,))",
    'nn.Conv({}, kernel_size=(2,), padding="CAUSAL")',
    "nn.ConvTranspose({}, (2,))",
    "nn.DenseGeneral({})",
]
KEEPING_LAYERS = [
    "nn.LayerNorm()",
    "nn.RMSNorm(epsilon=1e-3)",
    "nn.GroupNorm(1)",
    "nn.InstanceNorm()",
    "nn.PReLU()",
]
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
HEADER = "import functools\nfrom collections.abc import Callable, Sequence\n\nimport jax\nimport jax.numpy as jnp\n"
ENTRY_POINTS = """
model = {}({})


def init(key, x):
    return model.init({{"params": key, "dropout": key, "noise": key}}, x, True)


def run(variables, x, train, key):
    mutable = ["batch_stats", "moments", "intermediates"] if train else []
    return model.apply(variables, x, train, rngs={{"dropout": key, "noise": key}}, mutable=mutable)
"""


class Chooser:
    def __init__(self, seed):
        self.random = random.Random(seed) if seed else None

    def one_of(self, options):
        return self.random.choice(options) if self.random else options[0]

    def chance(self, probability):
        return bool(self.random) and self.random.random() < probability

    def name(self, plain, awkward, taken):
        name = base = self.one_of(awkward) if self.chance(0.4) else plain
        count = 1
        while name in taken:
            name, count = f"{base}{count}", count + 1
        taken.add(name)
        return name


@dataclass
class Source:
    files: dict[str, str]
    #: Text that the conversion must leave as it is.
    kept: list[str]
    class_count: int


@dataclass
class _Class:
    """One class while it is written."""

    words: dict[str, str]
    attributes: set[str]
    file_names: set[str]
    comments: list[str]
    sections: dict[str, list[str]] = field(default_factory=lambda: {"setup": [], "class": [], "file": []})
    is_compact: bool = False

    def steps(self, steps, variables, indices):
        return "\n".join(self.step(step, set(variables), indices) for step in steps)

    def step(self, step, variables, indices):
        construct, choose = CONSTRUCTS[step.construct], Chooser(step.seed)
        if "child" in construct.tags and not self.words["Child"]:  # shrinking took the class away
            return "pass"
        self.is_compact |= "plain" not in construct.tags
        words = dict(self.words)
        for key, plain in (("a", "first"), ("b", "second"), ("c", "third"), ("i", "index")):
            words[key] = choose.name(plain, LOCALS, variables)
        if "loop" in construct.tags:
            indices = (*indices, words["i"])
        text = "".join(construct.sections.values())
        if "$Extra" in text:
            words["Extra"] = choose.name("Part", CLASSES, self.file_names)
        for key in re.findall(r"\$([pq])\b", text):
            if key not in words and "def $p" in construct.sections.get("file", ""):
                words[key] = choose.name("helper", ["_helper", "build"], self.file_names)
            elif key not in words:
                words[key] = choose.name("part", ATTRIBUTES, self.attributes)
        fixed = ["4", "6", f"self.{words['width']}", f"(self.{words['width']} + 2)", "WIDTH"]
        widths = [*fixed, f"{words['x']}.shape[-1]"]
        name = choose.name("piece", LINEN_NAMES, self.attributes)
        words["name"] = f'f"{name}_{"_".join(f"{{{i}}}" for i in indices)}"' if indices else f'"{name}"'
        words["N"] = f", name={words['name']}" if choose.chance(0.5) else ""
        words |= {"W": choose.one_of(widths), "V": choose.one_of(widths), "w": choose.one_of(fixed)}
        words |= {key: choose.one_of(LAYERS).format(choose.one_of(widths)) for key in "LM"}
        words |= {key: choose.one_of(LAYERS).format(choose.one_of(fixed)) for key in "lm"}
        words["K"] = choose.one_of(KEEPING_LAYERS)
        body = self.steps(step.body, variables, indices) or "pass"

        def fill(template):
            template = re.sub(r"\$(?!BODY)([A-Za-z]+)", lambda match: words[match[1]], template)
            return re.sub(r"( *)\$BODY", lambda match: textwrap.indent(body, match[1]), template)

        for section, template in construct.sections.items():
            if section != "call":
                self.sections[section].append(fill(template))
        return self.commented(fill(construct.sections["call"]), choose)

    def commented(self, text, choose):
        if not choose.chance(0.3):
            return text
        comment = f"# remark {len(self.comments)}."
        self.comments.append(comment)
        first, newline, rest = text.partition("\n")
        return choose.one_of(
            [f"{comment}\n{text}", f"\n{comment}\n{text}", f"{first}  {comment}{newline}{rest}"]
        )


def _indent(text):
    return textwrap.indent(text, "    ")


def _write_class(spec, previous, file_names, comments):
    """The text of a class with its helpers, its name, and its `_Class`."""
    choose = Chooser(spec.seed)
    name = choose.name("Net", CLASSES, file_names)
    base_name, base = previous or (None, None)
    extends = spec.extends and base is not None
    attributes = base.attributes if extends else set()
    words = (
        dict(base.words) if extends else {key: choose.name(key, FIELDS[key][2], attributes) for key in FIELDS}
    )
    variables = set()
    words["x"] = choose.name("x", ["inputs", "features", "layer"], variables)
    words["train"] = choose.name("train", ["training", "rngs", "deterministic"], variables)
    words["Child"] = base_name or ""
    written = _Class(words, attributes, file_names, comments)
    x, train = words["x"], words["train"]
    call = written.steps(spec.steps, variables, ())
    setup = written.sections["setup"]
    members = ['"""What it does."""'] if choose.chance(0.3) else []
    if extends:
        call = f"{x} = super().__call__({x}, {train})\n{call}"
        setup = setup and ["super().setup()", *setup]
    else:
        fields = (
            f"{words[key]}: {kind}" + (f" = {value}" if value else "")
            for key, (kind, value, _) in FIELDS.items()
        )
        members.append("\n".join(fields))
    if setup:
        members.append("def setup(self):\n" + _indent("\n".join(setup)))
    signature = choose.one_of([f"{x}, {train}", f"{x}: jax.Array, {train}: bool = False"])
    decorator = "@nn.compact\n" if written.is_compact else ""
    members.append(
        f"{decorator}def __call__(self, {signature}):\n" + _indent(f"{call}\nreturn {x}".strip("\n"))
    )
    text = f"class {name}({base_name if extends else 'nn.Module'}):\n"
    text += _indent("\n\n".join(members + written.sections["class"]))
    return "\n\n\n".join([*written.sections["file"], text]) + "\n\n", name, written


def render(program):
    choose = Chooser(program.format_seed)
    statement, prefix = choose.one_of(list(IMPORTS.items()))
    indent, quote = choose.one_of(["    ", "  ", "  ", "\t"]), choose.one_of(['"', "'"])
    newline = "\r\n" if choose.chance(0.1) else "\n"

    def styled(text):
        text = re.sub(r"^(    )+", lambda match: indent * (len(match[0]) // 4), text, flags=re.M)
        return re.sub(r"\bnn\b", prefix, text).replace('"', quote)

    future = "from __future__ import annotations\n\n" if choose.chance(0.2) else ""
    start = f"{future}{HEADER}{statement}\n"
    kept, texts, names, file_names, previous = [], [], [], set(), None
    class_count = 0
    for spec in program.classes:
        text, name, written = _write_class(spec, previous, file_names, kept)
        previous = name, written
        names.append(name)
        class_count += len(re.findall("^class ", text, flags=re.M))
        texts.append(styled(text))
        if choose.chance(0.5):
            kept.append(choose.one_of(BYSTANDERS))
            texts[-1] += f"\n{kept[-1]}\n"
    files, constant = {}, "\nWIDTH = 6\n\n\n"
    if len(texts) > 1 and choose.chance(0.4):
        files["blocks.py"] = start + constant + texts.pop(0).rstrip("\n") + "\n"
        start += f"from blocks import {names[0]}\n"
    entry_points = ENTRY_POINTS.format(names[-1], Chooser(program.config_seed).one_of(CONFIGURATIONS))
    files["program.py"] = start + constant + "\n".join(texts) + styled(entry_points)
    files = {name: text.replace("\n", newline) for name, text in files.items()}
    return Source(files, [text.replace("\n", newline) for text in kept], class_count)
