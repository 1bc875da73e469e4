"""Makes a failing program smaller. Hypothesis's own shrinker needs more runs than a conversion can afford."""

from dataclasses import replace


def _simpler_steps(steps):
    for at, step in enumerate(steps):
        options = [(), *([step.body] if step.body else [])]
        options += [(replace(step, body=body),) for body in _simpler_steps(step.body)]
        options += [(replace(step, seed=0),)] if step.seed else []
        for option in options:
            yield (*steps[:at], *option, *steps[at + 1 :])


def _simpler(program):
    classes = program.classes
    if len(classes) > 1:
        yield replace(program, classes=classes[:-1])
        yield replace(program, classes=classes[1:])
    for seed in ("format_seed", "config_seed"):
        if getattr(program, seed):
            yield replace(program, **{seed: 0})
    for at, spec in enumerate(classes):
        options = [replace(spec, steps=steps) for steps in _simpler_steps(spec.steps)]
        for option in [*options, *([replace(spec, seed=0)] if spec.seed else [])]:
            yield replace(program, classes=(*classes[:at], option, *classes[at + 1 :]))


def shrink(program, fails, attempts=60):
    tried = set()
    while True:
        for candidate in _simpler(program):
            if len(tried) >= attempts:
                return program
            if candidate not in tried:
                tried.add(candidate)
                if fails(candidate):
                    program = candidate
                    break
        else:
            return program
