"""Recommend products to a synthetic shop's shoppers, and show the picks with their reasons.

    python examples/demo.py FOLDER [--step write|run|show]

Each shopper has one hobby, but a third of their purchases are random. psembed sees only who bought what.
"""

import argparse
import csv
import random
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from statistics import mean

HOBBIES = {
    "baking": "flour, yeast, whisk, rolling pin, cake tin, icing sugar, vanilla, oven glove",
    "camping": "tent, sleeping bag, head torch, gas stove, compass, rucksack, tarp, water filter",
    "cycling": "helmet, inner tube, bike pump, saddle, chain oil, bike lock, pedals, mudguard",
    "gardening": "trowel, compost, watering can, tomato seeds, secateurs, hose, rake, flower pot",
    "music": "guitar, plectrum, capo, amplifier, metronome, music stand, tuner, songbook",
    "painting": "easel, canvas, oil paint, palette, brush, turpentine, sketchbook, charcoal",
}
SHELVES = [products.split(", ") for products in HOBBIES.values()]
SHOPPERS, PURCHASES, AT_RANDOM = 1200, 6, 1 / 3
TOP = 3


def psembed(*arguments: object) -> None:
    if code := subprocess.call([sys.executable, "-m", "psembed", *map(str, arguments)]):
        sys.exit(code)


def write(folder: Path) -> None:
    draw = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "picks.csv").unlink(missing_ok=True)  # of an earlier demo; psembed overwrites no result
    with (folder / "purchases.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["customer", "product"])
        for shopper in range(SHOPPERS):
            for _ in range(PURCHASES):
                shelf = draw.choice(SHELVES) if draw.random() < AT_RANDOM else SHELVES[shopper % len(SHELVES)]
                table.writerow([shopper, draw.choice(shelf)])


def run(folder: Path) -> None:
    types = "--src-type", "shopper", "--dst-type", "product"
    psembed("run", folder / "purchases.csv", "--algorithm", "ranking", *types, "--out", folder)
    psembed("recommend", folder, "--top", TOP, "--reasons", "--to", folder / "picks.csv")


def show(folder: Path) -> None:
    bought, picks = defaultdict(set), defaultdict(list)
    for row in csv.DictReader((folder / "purchases.csv").read_text().splitlines()):
        bought[int(row["customer"])].add(row["product"])
    for row in csv.DictReader((folder / "picks.csv").read_text().splitlines()):
        picks[int(row["src"])].append(row)
    for shopper in range(len(SHELVES)):
        print(f"\nShopper {shopper} bought: {', '.join(sorted(bought[shopper]))}")
        for pick in sorted(picks[shopper], key=lambda pick: pick["rank"]):
            print(f"  try {pick['dst']}" + (f", because of {pick['reason']}" if pick["reason"] else ""))

    popular = [product for product, _ in Counter(chain(*bought.values())).most_common()]
    ours = {shopper: [pick["dst"] for pick in own] for shopper, own in picks.items()}
    baseline = {shopper: [one for one in popular if one not in own][:TOP] for shopper, own in bought.items()}
    print(f"\n{_in_hobby(ours):.0%} of all picks belong to the shopper's hobby;", end=" ")
    print(f"of the most popular products, {_in_hobby(baseline):.0%} would.")


def _in_hobby(lists: dict[int, list[str]]) -> float:
    return mean(product in SHELVES[shopper % len(SHELVES)] for shopper, own in lists.items() for product in own)


if __name__ == "__main__":
    steps = {"write": write, "run": run, "show": show}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--step", choices=steps, help="run only this step")
    arguments = parser.parse_args()
    for name in [arguments.step] if arguments.step else steps:
        steps[name](arguments.folder)
