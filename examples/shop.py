"""Write three months of a synthetic shop's events, for docs/tutorial.md.

    python examples/shop.py FOLDER

Customers mostly view products for their hobby. A purchase is likelier for those, for cheap products, and on a laptop.
"""

import math
import random
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pandas as pd
from demo import AT_RANDOM, SHELVES

CUSTOMERS, VIEWS_A_MONTH = 600, 3000


def write(folder: Path) -> None:
    draw = random.Random(0)
    prices = {product: draw.randrange(3, 60) for shelf in SHELVES for product in shelf}
    (folder / "events").mkdir(parents=True, exist_ok=True)
    pd.DataFrame(prices.items(), columns=["product", "price"]).to_parquet(folder / "products.parquet")
    for month in (1, 2, 3):
        rows = []
        for second in sorted(draw.sample(range(28 * 86400), VIEWS_A_MONTH)):
            customer, device = draw.randrange(CUSTOMERS), draw.choice(["phone", "laptop"])
            hobby = SHELVES[customer % len(SHELVES)]
            product = draw.choice(draw.choice(SHELVES) if draw.random() < AT_RANDOM else hobby)
            logit = 3 * (product in hobby) - prices[product] / 40 + (device == "laptop") / 2 - 2.5
            time, bought = (
                datetime(2025, month, 1) + timedelta(seconds=second),
                draw.random() < 1 / (1 + math.exp(-logit)),
            )
            rows.append((time, f"c{customer}", product, prices[product], device, int(bought)))
        columns = ["time", "customer", "product", "price", "device", "bought"]
        pd.DataFrame(rows, columns=columns).to_csv(folder / f"events/2025-0{month}.csv", index=False)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write(Path(sys.argv[1]))
