"""The demo's task: one sentence, one question about it, a one-word label.

The held-out rows use names and cities that the training rows lack.
"""

import itertools
import random

_TRAIN_NAMES = (
    "Alice Ben Carla David Emma Frank Grace Henry Irene Jack Karen Leo "
    "Maria Noah Olivia Peter Rosa Sam Tina Victor Wendy Adam Julia Oscar"
)
_TEST_NAMES = "Anna Bruno Clara Daniel Elena Felix Hannah Ivan Laura Martin Nina Simon"
_TRAIN_CITIES = (
    "Paris London Tokyo Berlin Madrid Rome Cairo Boston Dublin Vienna Oslo Lima "
    "Seoul Toronto Chicago Athens Prague Mumbai Denver Moscow Beijing Miami Munich Nairobi"
)
_TEST_CITIES = (
    "Lisbon Warsaw Seattle Bangkok Helsinki Dallas Milan Istanbul Montreal Delhi Geneva Osaka"
)
_THINGS = "apples books candles shoes lamps pencils flowers tickets plates socks maps chairs"
_SENTENCES = ("{name} bought {things} in {city}.", "In {city}, {name} bought {things}.")

Rows = list[dict[str, str]]


def lookup_task() -> tuple[Rows, Rows]:
    """The 512 training rows and the 64 held-out rows."""
    rng = random.Random(0)
    return _rows(_TRAIN_NAMES, _TRAIN_CITIES, 512, rng), _rows(_TEST_NAMES, _TEST_CITIES, 64, rng)


def _rows(names: str, cities: str, count: int, rng: random.Random) -> Rows:
    """Distinct rows. Half ask for the person, and half for the city."""
    facts = list(itertools.product(_SENTENCES, names.split(), _THINGS.split(), cities.split()))
    rows = []
    for index, (sentence, name, things, city) in enumerate(rng.sample(facts, count)):
        field, label = ("person", name) if index % 2 else ("city", city)
        text = sentence.format(name=name, things=things, city=city)
        rows.append({"prompt": f"{text} Which {field}?", "label": label})
    rng.shuffle(rows)
    return rows
