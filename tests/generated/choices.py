"""Seeded choices, each of which can be undone without changing the others."""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Chooser:
    seed: int
    undone: frozenset[tuple[int, str]]
    #: Gains each choice that was not the plainest, by seed and key, with its label.
    made: dict[tuple[int, str], str]
    prefix: str = ""

    def within(self, key):
        return replace(self, prefix=f"{self.prefix}{key}/")

    def one_of(self, key, options, *, chance=1.0, label=None):
        """With probability `chance` any of the options, and else the first, which is the plainest."""
        options, place = list(options), (self.seed, self.prefix + key)
        if not self.seed or place in self.undone:
            return options[0]
        generator = random.Random(f"{self.seed} {place[1]}")
        option = generator.choice(options) if generator.random() < chance else options[0]
        if option != options[0]:
            self.made[place] = f"{label}:{option}" if label else ""
        return option

    def rarely(self, key, chance, options, label=None):
        """With probability `chance` one of the options, and else `None`."""
        return self.one_of(key, [None, *options], chance=chance * (1 + 1 / len(options)), label=label)

    def chance(self, key, chance):
        return bool(self.rarely(key, chance, [True]))

    def name(self, key, plain, awkward, taken):
        name = base = self.rarely(key, 0.4, awkward, f"${key}") or plain
        count = 1
        while name in taken:
            name, count = f"{base}{count}", count + 1
        taken.add(name)
        return name
