"""Embed a synthetic shop's purchases, and show which products come out similar.

    python examples/demo.py FOLDER [--step write|run|show]

Each shopper has one hobby, but a third of their purchases are random. psembed sees only who bought what.
"""

import argparse
import csv
import random
import subprocess
import sys
from pathlib import Path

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


def psembed(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-m", "psembed", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def write(folder: Path) -> None:
    draw = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "purchases.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["customer", "product"])
        for shopper in range(SHOPPERS):
            for _ in range(PURCHASES):
                shelf = draw.choice(SHELVES) if draw.random() < AT_RANDOM else SHELVES[shopper % len(SHELVES)]
                table.writerow([shopper, draw.choice(shelf)])


def run(folder: Path) -> None:
    psembed("run", folder / "purchases.csv", "--src-type", "shopper", "--dst-type", "product", "--out", folder)


def show(folder: Path) -> None:
    print("\nThe products most like each of these, learnt from purchases alone:\n")
    right = 0
    for shelf in SHELVES:
        found = [line.split("\t")[0] for line in psembed("similar", folder, shelf[0], "--top", 5).splitlines()]
        right += len(set(found) & set(shelf))
        print(f"  {shelf[0]:8} {', '.join(found)}")
    print(f"\n{right} of {5 * len(SHELVES)} belong to the same hobby; chance would give about 4.")


if __name__ == "__main__":
    steps = {"write": write, "run": run, "show": show}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--step", choices=steps, help="run only this step")
    arguments = parser.parse_args()
    for name in [arguments.step] if arguments.step else steps:
        steps[name](arguments.folder)
