"""Writes train.jsonl and test.jsonl.

Each example's record is random, so only the tool's result tells the answer. The two files share
no name, city or job.
"""

import json
import random
from pathlib import Path

TRAIN = {
    "person": "Alice Ben Carla David Emma Frank Grace Henry Irene Jack Karen Leo Maria Noah Olivia",
    "city": "London Tokyo Berlin Madrid Cairo Boston Dublin Vienna Oslo Lima Seoul Athens",
    "job": "baker nurse pilot farmer lawyer doctor painter singer writer chef judge sailor",
}
TEST = {
    "person": "Bruno Clara Daniel Elena Felix Hannah Ivan Laura Martin Nina Simon Victor",
    "city": "Lisbon Warsaw Seattle Bangkok Helsinki Dallas Milan Istanbul Delhi Geneva",
    "job": "dentist plumber dancer barber tailor banker waiter miner poet chemist",
}

rng = random.Random(0)
for name, words, count in (("train", TRAIN, 128), ("test", TEST, 64)):
    with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
        for _ in range(count):
            person, city, job = (rng.choice(choices.split()) for choices in words.values())
            row = {"prompt": f"Which city does {person} live in?", "label": city}
            hidden = {"person": person, "record": f"{person} is a {job} in {city}."}
            print(json.dumps(row | hidden), file=file)
