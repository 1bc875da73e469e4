"""Linen programs as data: the grammar, and the random draw of a program's steps."""

import random
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

#: The files of the grammar, each with its share of the steps.
TOPICS = {"constructs.txt": 3, "python.txt": 4, "shapes.txt": 4}
RANKS = (3, 3, 3, 3, 1, 2, 2, 4, 4, 5)


@dataclass(frozen=True)
class Construct:
    topic: str
    tags: frozenset[str]
    #: Text for `call`, `setup`, `class` and `file`.
    sections: dict[str, str]

    @property
    def text(self):
        return "\n".join(self.sections.values())

    def option(self, key, default=None):
        """The value of the tag `key=value`."""
        return next((tag.partition("=")[2] for tag in self.tags if tag.startswith(f"{key}=")), default)

    def suits(self, rank):
        return str(rank) in self.option("ranks", str(rank))


def _entries(topic):
    _, *entries = re.split(r"^== ", Path(__file__).with_name(topic).read_text("utf-8"), flags=re.M)
    for entry in entries:
        header, text = entry.split("\n", 1)
        if not header.endswith(":"):
            yield header, text
            continue
        for line in text.strip().splitlines():
            name, code = line.split(":", 1)
            yield header + name, code


def _read_grammar():
    sorts = defaultdict(dict)
    for topic in TOPICS:
        for header, text in _entries(topic):
            title, *tags = header.split()
            sort, _, name = title.rpartition(":")
            parts = ["call", *re.split(r"^-- (\w+)\n", text, flags=re.M)]
            sections = {key: text.strip() for key, text in zip(parts[::2], parts[1::2])}
            assert name not in sorts[sort], f"{title} is defined twice"
            sorts[sort][name] = Construct(topic, frozenset(tags), sections)
    return sorts.pop(""), dict(sorts)


#: Steps by name, and the fragments that fill their slots by sort and name.
CONSTRUCTS, FRAGMENTS = _read_grammar()


@dataclass(frozen=True)
class Step:
    construct: str
    #: Seeds the choice of fragments, widths and names. Zero takes the plainest of each, here and below.
    seed: int = 0
    body: tuple["Step", ...] = ()


@dataclass(frozen=True)
class Class:
    steps: tuple[Step, ...]
    seed: int = 0
    #: Whether it inherits from the class before it, and starts by calling that.
    extends: bool = False


@dataclass(frozen=True)
class Program:
    """The last class is the model. Each class may build the one before it."""

    classes: tuple[Class, ...]
    format_seed: int = 0
    config_seed: int = 0
    rank: int = 3
    #: Single choices, by seed and key, that the shrinker has set to the plainest option.
    undone: frozenset[tuple[int, str]] = frozenset()


class _Draw:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rank = self.random.choice(RANKS)

    def seed(self):
        return self.random.randrange(1, 10**9)

    def names(self, needs, without):
        return [
            name
            for name, construct in CONSTRUCTS.items()
            if needs <= construct.tags and not without & construct.tags and construct.suits(self.rank)
        ]

    def step(self, needs, without, depth):
        names = self.names(needs, without)
        if "held" not in without and self.random.random() < 0.7:
            # A holder is only of interest if what follows uses it, in loops and branches too.
            chosen = "held" if depth > 1 or self.random.random() < 0.6 else "nests"
            names = [name for name in names if chosen in CONSTRUCTS[name].tags] or names
        topics = [topic for topic in TOPICS if any(CONSTRUCTS[name].topic == topic for name in names)]
        [topic] = self.random.choices(topics, [TOPICS[topic] for topic in topics])
        names = [name for name in names if CONSTRUCTS[name].topic == topic]
        [name] = self.random.choices(names, [int(CONSTRUCTS[name].option("weight", 1)) for name in names])
        construct, body = CONSTRUCTS[name], ()
        if "$BODY" in construct.text and depth < 2:
            without = (without | {"once"}) - ({"held"} if construct.option("holds") else set())
            body = tuple(self.step(needs, without, depth + 1) for _ in range(self.random.choice([1, 1, 2])))
        return Step(name, self.seed(), body)

    def a_class(self, is_first):
        needs = {"plain"} if self.random.random() < 0.15 else set()
        without = {"held", "child"} if is_first else {"held"}
        steps = [self.step(needs, without, 0) for _ in range(self.random.choice([1, 1, 2, 2, 3]))]
        extends = not is_first and self.random.random() < 0.2
        if not is_first and not extends:
            use = self.random.choice(self.names(needs | {"child"}, set()))
            steps.insert(self.random.randint(0, len(steps)), Step(use, self.seed()))
        if self.random.random() < 0.7:  # a wrong size shows only in a layer that takes it
            steps.append(Step("setup-layer" if needs else "layer", self.seed()))
        return Class(tuple(steps), self.seed(), extends)


def draw_program(seed, number):
    """The same program for the same seed, number and grammar."""
    draw = _Draw(f"{seed}-{number}")
    classes = tuple(draw.a_class(at == 0) for at in range(draw.random.choice([1, 1, 1, 1, 2, 2, 2, 3])))
    return Program(classes, draw.seed(), draw.seed(), draw.rank)


def with_construct(name, seed=0):
    """A program that has the construct between two layers."""
    construct, layer = CONSTRUCTS[name], Step("layer")
    step = Step(name, seed, (layer,) if "$BODY" in construct.text else ())
    if "held" in construct.tags:
        step = Step("mutated-dict", 0, (step,))
    classes = (*[Class((layer,))] * ("child" in construct.tags), Class((layer, step, layer), seed))
    return Program(classes, seed, rank=next(filter(construct.suits, RANKS)))
