"""Seeded random patient histories, which sit near the edges of the presets' rules."""

import random

from records import Records

FASTING, RANDOM = "1558-6", "2345-7"


def random_histories(patients, seed, inpatient_only=False):
    rng, records = random.Random(seed), Records()
    kinds = ["inpatient"] if inpatient_only else ["inpatient", "outpatient", "emergency"]
    codes = ["250.00", "E11.9", "E11.9", "O80", "250.40", "E11.40", "I10", "428.0", "493.90"]
    for number in range(patients):
        records.patient(str(number), born=f"{rng.choice([1950, 1950, 1990])}-01-01", visits=0)
        for _ in range(rng.randint(15, 30)):
            records.visit(rng.randrange(4500), rng.choice(kinds))
        for _ in range(rng.randint(0, 8)):
            code = rng.choice(codes)
            late = 2000 * (code in ("250.40", "E11.40"))
            records.code(
                late + rng.randrange(0, 2000, 73), code, rng.choice(kinds), rng.randint(0, 1)
            )
        for _ in range(rng.randint(0, 5)):
            test = rng.choice(
                [("4548-4", rng.choice([6.4, 6.5]), "%"), (RANDOM, rng.choice([199, 200]), "mg/dL")]
            )
            records.lab(rng.randrange(0, 1500, 146), *test)
    return records
