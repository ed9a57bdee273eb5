"""Damaged copies of good input. The same seed always gives the same copy.

FUZZ_ROUNDS sets how many copies each test tries.
"""

import json
import os
import re
from random import Random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
NUMBERS = ["0", "-1", "1e999", "9" * 9, "9" * 30, "9" * 400, "9" * 5000, "0.0001", "1,234", "nan"]
PIECES = [
    *"\"'|,;:\t\n\r []{}()&*!#%-+.=\\/?<@_\x00\x1b\x85\u2028²٣é",
    *NUMBERS,
    *("", "null", "true", "[]", "{}", '""', "[0-99999]", "now+999999999weeks", "1-12:00:00"),
    *("<<: ", "&a ", "*a", "!!set ", "---\n", "%YAML 9.9\n---\n", '"\\U99999999"', '"\\ud800"'),
    *("0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", "0001-01-01", "9999-12-31"),
]
VALUES = [None, True, 0, -1, 0.5, 10**9, 2**63, 10**30, 1e308, [], [[]], [None], [{}], {}, {"a": 1}]


def misspelt(text, random):
    """With a few words replaced, added or left out."""
    words = re.findall(r"[\w.]+|\W", text)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(words))
        new = random.choice(random.choice([PIECES, NUMBERS, words]))
        words[at : at + random.choice([0, 1, 1, 1, 5])] = [new]
    return "".join(words)


def reshaped(text, random):
    """JSON that is still well formed, with a few values of another kind, misspelt or gone."""
    top = [json.loads(text)]
    for _ in range(random.randint(1, 2)):
        holder, key = random.choice(list(_places(top)))
        if isinstance(holder[key], str) and holder[key] and random.random() < 0.6:
            holder[key] = misspelt(holder[key], random)
        elif holder is not top and random.random() < 0.2:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(random.choice(random.choice([VALUES, PIECES]))))
    return json.dumps(top[0])


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


def damaged(*samples):
    for seed in range(ROUNDS):
        random = Random(seed)
        text = random.choice(samples)
        yield (reshaped if text[0] == "{" and seed % 4 else misspelt)(text, random)
