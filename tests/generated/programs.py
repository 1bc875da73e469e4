"""Linen programs as data: the constructs, and the Hypothesis strategy that combines them."""

import re
from dataclasses import dataclass
from pathlib import Path

import hypothesis
from hypothesis import strategies as st


@dataclass(frozen=True)
class Construct:
    tags: frozenset[str]
    #: Text for `call`, `setup`, `class` and `file`.
    sections: dict[str, str]


def _read_constructs():
    _, *entries = re.split(r"^== ", Path(__file__).with_name("constructs.txt").read_text(), flags=re.M)
    for entry in entries:
        header, text = entry.split("\n", 1)
        name, *tags = header.split()
        parts = ["call", *re.split(r"^-- (\w+)\n", text, flags=re.M)]
        yield name, Construct(
            frozenset(tags), {key: text.strip() for key, text in zip(parts[::2], parts[1::2])}
        )


CONSTRUCTS = dict(_read_constructs())


@dataclass(frozen=True)
class Step:
    construct: str
    #: Seeds the choice of widths, layers and names. Zero takes the plainest of each, here and below.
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


# Hypothesis mixes in integers of 100 and up that it finds in the project's source. With every choice below
# that, a seed draws the same programs after the source has changed.
seeds = st.builds(lambda high, low: 100 * high + low, st.integers(0, 99), st.integers(0, 99))


@st.composite
def _steps(draw, without, needs, depth=0):
    names = [name for name, c in CONSTRUCTS.items() if needs <= c.tags and not without & c.tags]
    nesting = [name for name in names if "$BODY" in "".join(CONSTRUCTS[name].sections.values())]
    names = [name for name in names if name not in nesting] if depth == 2 else names + nesting
    steps = []
    for _ in range(draw(st.integers(1, 2 if depth else 4))):
        name, body = draw(st.sampled_from(names[draw(st.integers(0, 1)) :: 2])), ()
        if name in nesting:
            body = draw(_steps(without | {"once"}, needs, depth + 1))
        steps.append(Step(name, draw(seeds), body))
    return tuple(steps)


@st.composite
def programs(draw):
    classes = []
    for _ in range(draw(st.sampled_from([1, 1, 2, 2, 3]))):
        needs = draw(st.sampled_from([set(), set(), set(), {"plain"}]))
        steps = list(draw(_steps(set() if classes else {"child"}, needs)))
        extends = bool(classes) and draw(st.integers(0, 4)) == 4
        if classes and not extends:
            uses = [name for name, construct in CONSTRUCTS.items() if needs | {"child"} <= construct.tags]
            steps.insert(draw(st.integers(0, len(steps))), Step(draw(st.sampled_from(uses)), draw(seeds)))
        classes.append(Class(tuple(steps), draw(seeds), extends))
    return Program(tuple(classes), draw(seeds), draw(seeds))


def draw_programs(count, seed):
    """`count` different programs, the same ones for the same seed and version of Hypothesis."""
    found = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=8 * count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def collect(program):
        found[program] = None

    collect()
    # Hypothesis follows each example with near copies of it, which would teach little at this price.
    return list(found)[::-1][:: max(len(found) // count, 1)][:count]


def one_of_each(seed=0):
    """For each construct, a program that has it between two layers."""
    layer = Step("layer")
    return {
        name: Program(
            (
                *[Class((layer,))] * ("child" in construct.tags),
                Class((layer, Step(name, seed, (layer,)), layer), seed),
            ),
            seed,
        )
        for name, construct in CONSTRUCTS.items()
    }
