"""Makes a failing program smaller., and names what is left."""

from dataclasses import replace

from tests.generated.programs import Step
from tests.generated.render import render

#: By the start of a choice's label.
CIRCUMSTANCES = {
    "$": "awkward name",
    "precision:bfloat16": "bfloat16",
    "precision:float64": "float64",
    "lookup-of-model": "reflection",
    "resized-input": "resized",
}


def _simpler_steps(steps):
    for at, step in enumerate(steps):
        options = [(), *([step.body] if step.body else [])]
        options += [(replace(step, body=body),) for body in _simpler_steps(step.body)]
        for option in options:
            yield (*steps[:at], *option, *steps[at + 1 :])


def _fewer_parts(program):
    classes = program.classes
    if len(classes) > 1:
        yield replace(program, classes=classes[:-1])
        yield replace(program, classes=classes[1:])
    for at, spec in enumerate(classes):
        for steps in _simpler_steps(spec.steps):
            yield replace(program, classes=(*classes[:at], replace(spec, steps=steps), *classes[at + 1 :]))
    if program.rank != 3:
        yield replace(program, rank=3)


def _plain_layers(program):
    """Many steps matter only as a layer that takes a size."""
    for at, spec in enumerate(program.classes):
        for place, step in enumerate(spec.steps):
            if step.construct != "layer":
                plainer = replace(spec, steps=(*spec.steps[:place], Step("layer"), *spec.steps[place + 1 :]))
                yield replace(program, classes=(*program.classes[:at], plainer, *program.classes[at + 1 :]))


def _fewer_choices(program):
    """Most choices do not matter, so they are undone in groups before they are tried one by one."""
    choices = render(program).choices
    minor = [place for place, label in choices.items() if label[:1] in ("", "$")]
    groups = [minor, [place for place in minor if not choices[place]]]
    groups += [
        [place for place in choices if place[0] == seed] for seed in dict.fromkeys(s for s, _ in choices)
    ]
    for group in (*groups, *([place] for place in choices)):
        if group:
            yield replace(program, undone=program.undone | set(group))


def shrink(program, fails, attempts=60):
    def identity(candidate):
        source = render(candidate)
        return tuple(source.files.values()), source.inputs

    tried = {identity(program)}
    for simpler in (_fewer_parts, _plain_layers, _fewer_choices, _fewer_parts):
        candidates = simpler(program)
        while (candidate := next(candidates, None)) and len(tried) <= attempts:
            if (key := identity(candidate)) not in tried:
                tried.add(key)
                if fails(candidate):
                    program, candidates = candidate, simpler(candidate)
    return program


def _constructs(steps):
    for step in steps:
        yield step.construct
        yield from _constructs(step.body)


def kind_of(program):
    """The constructs of a shrunk program, other than plain layers, and the circumstances that it needs."""
    names = {name for spec in program.classes for name in _constructs(spec.steps)} - {"layer"}
    labels = render(program).choices.values()
    needs = [
        need for start, need in CIRCUMSTANCES.items() if any(label.startswith(start) for label in labels)
    ]
    return " + ".join(sorted(names) or ["layer"]) + "".join(f" [{need}]" for need in needs)


def choices_of(program):
    labels = [
        *filter(None, render(program).choices.values()),
        *[f"rank:{program.rank}"] * (program.rank != 3),
    ]
    return " ".join(dict.fromkeys(labels))
