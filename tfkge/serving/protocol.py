"""The values that have a fixed meaning in every signature."""

import numpy as np

TAILS, HEADS = 0, 1  # a query's direction: the end of the triple that it predicts
NO_ID = -1
NO_SCORE = float(np.finfo(np.float32).min)  # TFLite would clamp minus infinity to this anyway

MAX_NEW_FACTS = 128  # of one new entity, in a signature
