"""Embed a made-up shop's baskets, and show which products come out alike.

    python examples/demo.py FOLDER

Each shopper has one hobby, but a third of what they buy is at random. psembed sees only who bought what.
"""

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
SHOPPERS, PURCHASES, AT_RANDOM = 1200, 6, 1 / 3


def psembed(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-m", "psembed", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def main(folder: Path) -> None:
    shelves, draw = [products.split(", ") for products in HOBBIES.values()], random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "purchases.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["customer", "product"])
        for shopper in range(SHOPPERS):
            for _ in range(PURCHASES):
                shelf = draw.choice(shelves) if draw.random() < AT_RANDOM else shelves[shopper % len(shelves)]
                table.writerow([shopper, draw.choice(shelf)])
    psembed("run", folder / "purchases.csv", "--src-type", "shopper", "--dst-type", "product", "--out", folder)
    print("\nThe products most like each of these, learnt from purchases alone:\n")
    right = 0
    for shelf in shelves:
        found = [line.split("\t")[0] for line in psembed("similar", folder, shelf[0], "--top", 5).splitlines()]
        right += len(set(found) & set(shelf))
        print(f"  {shelf[0]:8} {', '.join(found)}")
    print(f"\n{right} of {5 * len(shelves)} belong to the same hobby; chance would give about 4.")
    print(f"Try another: .venv/bin/psembed similar {folder} compass")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
