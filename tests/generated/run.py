"""Check many generated programs: `python -m tests.generated.run --count 2000 --seed 1`."""

import tempfile
import time
from collections import Counter
from pathlib import Path

import click

import tests.conftest  # noqa: F401  (JAX's settings, which must come before JAX)
from tests.generated.programs import draw_programs, one_of_each
from tests.generated.properties import check, clear_caches
from tests.generated.shrink import shrink

#: JAX keeps every operation that it has compiled, and a process can only map so many.
PROGRAMS_PER_CACHE = 150


def save(program, kind, folder, run, attempts):
    def fails(candidate):
        fault = check(candidate, run=run).fault
        return fault is not None and fault.kind == kind

    program = shrink(program, fails, attempts)
    result = check(program, run=run)
    for side, files in (("before", result.before), ("after", result.after)):
        (folder / side).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / side / name).write_bytes(text.encode())
    (folder / "fault.txt").write_text(f"{program}\n\n{result.fault}\n", encoding="utf-8")


@click.command(help="Convert generated Linen programs, and save the smallest form of each fault.")
@click.option("--count", default=200, help="How many programs to draw.")
@click.option("--seed", default=0)
@click.option("--each", is_flag=True, help="Check each construct on its own instead.")
@click.option("--run/--no-run", default=True, help="Whether to run the programs, or only convert them.")
@click.option("--shrink", "attempts", default=60, help="How many smaller programs to try for each fault.")
@click.option(
    "--out", type=click.Path(path_type=Path), help="Where to save faults; by default a temporary folder."
)
def main(count, seed, each, run, attempts, out):
    programs = list(one_of_each(seed).values()) if each else draw_programs(count, seed)
    tallies = {name: Counter() for name in ("Programs", "Classes", "Fallbacks", "Refused by Linen", "Faults")}
    started = time.process_time()
    for number, program in enumerate(programs, 1):
        result = check(program, run=run)
        verdict = "failed" if result.fault else "invalid" if result.invalid else "passed"
        tallies["Programs"][
            "unchanged" if verdict == "passed" and result.after == result.before else verdict
        ] += 1
        tallies["Classes"] += result.outcomes
        tallies["Fallbacks"] += result.reasons
        if result.invalid:
            tallies["Refused by Linen"][str(result.invalid)] += 1
        if result.fault:
            kind = result.fault.kind
            tallies["Faults"][kind] += 1
            if each or tallies["Faults"][kind] == 1:
                out = out or Path(tempfile.mkdtemp(prefix="generated-"))
                save(program, kind, out / f"{seed}-{number}", run, attempts)
                click.echo(f"{out / f'{seed}-{number}'}: {kind}")
        if number % PROGRAMS_PER_CACHE == 0:
            clear_caches()
    for title, tally in tallies.items():
        click.echo("\n".join([f"{title}:", *(f"{times:6} {name}" for name, times in tally.most_common())]))
    click.echo(f"{time.process_time() - started:.0f} s of CPU time")
    raise SystemExit(1 if tallies["Faults"] else 0)


if __name__ == "__main__":
    main()
