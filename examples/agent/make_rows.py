"""Writes train.jsonl and test.jsonl.

Each row's record is drawn afresh, so only the tool's result tells the answer. The two files share
no name, city, pet or job.
"""

import json
import random
from pathlib import Path

QUESTIONS = {
    "city": "Which city does {} live in?",
    "pet": "Which pet does {} have?",
    "job": "Which job does {} do?",
}
TRAIN = {
    "person": "Alice Ben Carla David Emma Frank Grace Henry Irene Jack Karen Leo Maria Noah Olivia",
    "city": "London Tokyo Berlin Madrid Cairo Boston Dublin Vienna Oslo Lima Seoul Athens",
    "pet": "cat dog parrot rabbit horse turtle snake goat duck frog pig spider",
    "job": "baker nurse pilot farmer lawyer doctor painter singer writer chef judge sailor",
}
TEST = {
    "person": "Bruno Clara Daniel Elena Felix Hannah Ivan Laura Martin Nina Simon Victor",
    "city": "Lisbon Warsaw Seattle Bangkok Helsinki Dallas Milan Istanbul Delhi Geneva",
    "pet": "hamster lizard pony canary sheep chicken donkey crab owl rat",
    "job": "dentist plumber actor barber tailor banker waiter miner poet chemist",
}

rng = random.Random(0)
for name, words, count in (("train", TRAIN, 240), ("test", TEST, 96)):
    with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
        for field in [*QUESTIONS] * (count // len(QUESTIONS)):
            record = {key: rng.choice(choices.split()) for key, choices in words.items()}
            person = record.pop("person")
            row = {"prompt": QUESTIONS[field].format(person), "label": record[field]}
            print(json.dumps(row | {"person": person, "record": record}), file=file)
