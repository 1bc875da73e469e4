"""Check many generated programs: `python -m tests.generated.run --count 2000 --seed 1 --jobs 2`."""

import functools
import itertools
import multiprocessing
import re
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import click

import tests.conftest  # noqa: F401  (JAX's settings, which must come before JAX)
from tests.generated.programs import CONSTRUCTS, draw_program, with_construct
from tests.generated.properties import check, clear_caches
from tests.generated.render import render
from tests.generated.shrink import choices_of, kind_of, shrink

#: JAX keeps every operation that it has compiled, and a process can only map so many.
PROGRAMS_PER_CACHE = 400
TALLIES = ("Programs", "Classes", "Constructions", "Fallbacks", "Refused by Linen", "Symptoms", "Kinds")


@dataclass(frozen=True)
class Settings:
    seed: int
    each: bool
    run: bool
    attempts: int
    only_count: str | None
    show: bool
    out: Path | None

    def program(self, number):
        if self.each:
            return with_construct(list(CONSTRUCTS)[number], self.seed)
        return draw_program(self.seed, number)


@dataclass
class Finding:
    tallies: dict[str, Counter] = field(default_factory=lambda: defaultdict(Counter))
    text: str = ""
    checking_seconds: float = 0
    shrinking_seconds: float = 0


_checked = itertools.count(1)


def _check(settings, program):
    if next(_checked) % PROGRAMS_PER_CACHE == 0:
        clear_caches()
    return check(program, run=settings.run)


def _listing(title, files):
    return "".join(f"--- {title}: {name}\n{text}\n" for name, text in files.items())


def _describe(settings, number, program, result):
    title = result.fault.symptom if result.fault else result.invalid or "no fault"
    text = f"=== program {number}: {title}\n{kind_of(program)}: {choices_of(program)}\n{render(program).inputs}\n"
    text += _listing("before", result.before) + (_listing("after", result.after) if settings.show else "")
    return text + (f"--- {result.fault}\n" if result.fault else "")


def _save(folder, result, text):
    for side, files in (("before", result.before), ("after", result.after)):
        (folder / side).mkdir(parents=True, exist_ok=True)
        for name, source in files.items():
            (folder / side / name).write_bytes(source.encode())
    (folder / "fault.txt").write_text(text, encoding="utf-8")


def _cause(fault):
    """Values that are only just off may first show in another comparison, once the program is smaller."""
    return re.sub("^(output|training output|state|gradients): ", "", fault.symptom)


def _shrunk(settings, program, result):
    results = {program: result}

    def fails(candidate):
        results[candidate] = _check(settings, candidate)
        fault = results[candidate].fault
        return fault is not None and _cause(fault) == _cause(result.fault)

    smallest = shrink(program, fails, settings.attempts)
    return smallest, results[smallest]


def examine(settings, number):
    finding, started = Finding(), time.process_time()
    program = settings.program(number)
    result, tallies = _check(settings, program), finding.tallies
    finding.checking_seconds = time.process_time() - started
    unchanged = result.after == result.before
    tallies["Programs"][
        "failed" if result.fault else "invalid" if result.invalid else "unchanged" if unchanged else "passed"
    ] += 1
    tallies.update(Classes=result.outcomes, Constructions=result.constructions, Fallbacks=result.reasons)
    if result.invalid:
        tallies["Refused by Linen"][str(result.invalid)] += 1
    if result.fault:
        tallies["Symptoms"][result.fault.symptom] += 1
        if settings.only_count and re.search(settings.only_count, result.fault.symptom):
            return finding
        if settings.attempts:
            program, result = _shrunk(settings, program, result)
            tallies["Kinds"][kind_of(program)] += 1
            finding.shrinking_seconds = time.process_time() - started - finding.checking_seconds
    if result.fault or settings.show:
        finding.text = _describe(settings, number, program, result)
        if settings.out:
            _save(settings.out / f"{settings.seed}-{number}", result, finding.text)
    return finding


def _findings(settings, numbers, jobs):
    work = functools.partial(examine, settings)
    if jobs == 1:
        yield from map(work, numbers)
        return
    # JAX's threads do not survive a fork.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(work, numbers)


@click.command(help="Convert generated Linen programs, and print the smallest form of each fault.")
@click.option("--count", default=200, help="How many programs to draw.")
@click.option("--seed", default=0)
@click.option("--start", default=0, help="The number of the first program.")
@click.option(
    "--number", "numbers", type=int, multiple=True, help="Check this program, and show both versions."
)
@click.option("--each", is_flag=True, help="Check each construct on its own instead.")
@click.option("--run/--no-run", default=True, help="Whether to run the programs, or only convert them.")
@click.option("--shrink", "attempts", default=60, help="How many smaller programs to try for each fault.")
@click.option("--no-shrink", is_flag=True, help="Print each faulty program as it was drawn.")
@click.option("--only-count", metavar="REGEX", help="Neither shrink nor print faults with this symptom.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="How many processes to use.")
@click.option("--out", type=click.Path(path_type=Path), help="Also save the faults in this folder.")
def main(count, seed, start, numbers, each, run, attempts, no_shrink, only_count, jobs, out):
    settings = Settings(seed, each, run, 0 if no_shrink else attempts, only_count, bool(numbers), out)
    numbers = numbers or range(start, len(CONSTRUCTS) if each else start + count)
    tallies, checking, shrinking = {title: Counter() for title in TALLIES}, 0, 0
    for done, finding in enumerate(_findings(settings, numbers, jobs), 1):
        for title, tally in finding.tallies.items():
            tallies[title] += tally
        checking, shrinking = checking + finding.checking_seconds, shrinking + finding.shrinking_seconds
        if finding.text:
            click.echo(finding.text)
        if done % 100 == 0:
            click.echo(f"{done} of {len(numbers)} checked, {tallies['Symptoms'].total()} failed", err=True)
    for title, tally in tallies.items():
        click.echo("\n".join([f"{title}:", *(f"{times:6} {name}" for name, times in tally.most_common())]))
    click.echo(
        f"CPU time: {checking / max(len(numbers), 1):.2f} s a program, and {shrinking:.0f} s of shrinking"
    )
    raise SystemExit(1 if tallies["Symptoms"] else 0)


if __name__ == "__main__":
    main()
