"""Cleveland's 303 real patients, dealt at random to five sites."""

import numpy as np
import pandas as pd

from fedcohort.examples import HEART_DATA


def generate(seed: int = 0) -> pd.DataFrame:
    """Make the table of Cleveland's patients, with "hospital" naming the site each is dealt to."""
    table = pd.read_csv(HEART_DATA, dtype=str, keep_default_na=False)
    table = table[table["hospital"] == "Cleveland"]
    sites = np.random.default_rng(seed).permutation(len(table)) % 5
    return table.assign(hospital=[f"Site {site + 1}" for site in sites])
