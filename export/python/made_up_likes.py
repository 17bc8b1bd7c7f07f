"""Prints a synthetic table for `recommend.py`: each person likes pastimes of two categories."""

import random

CATEGORIES = [
    "hiking camping climbing kayaking fishing birdwatching caving orienteering",
    "chess go bridge poker backgammon crosswords sudoku mahjong",
    "baking brewing pickling barbecue cheesemaking foraging gardening beekeeping",
    "piano guitar drums singing violin opera jazz composing",
    "football tennis swimming cycling running rowing boxing badminton",
    "painting pottery knitting woodwork sewing photography origami calligraphy",
]

random.seed(0)
print("person,pastime")
for person in range(1, 401):
    for category in random.sample(CATEGORIES, 2):
        for pastime in random.sample(category.split(), 4):
            print(f"person {person},{pastime}")
