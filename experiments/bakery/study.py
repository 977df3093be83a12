"""Does the discount matter in the bakery, or only the learning rate? From the sweep's folder to an answer.

runsleuth sweep experiments/bakery/bakery.yaml --out runs/bakery-sweep
python experiments/bakery/study.py runs/bakery-sweep
"""

import sys

from runsleuth.analysis import load, probability_of_improvement, summarize, time_to_threshold

LR, GAMMA, METRIC = "config/training.lr", "config/training.gamma", "eval/episode_return"
GOOD_RETURN = 7.0

frame = load(sys.argv[1])
fast = frame[frame[LR] == frame[LR].max()]
last = fast.groupby("trial").tail(1)
tables = {
    "Which setting won?": summarize(frame, [LR, GAMMA], METRIC).drop(columns="note"),
    "At the better learning rate, is the discount's lead luck?": probability_of_improvement(fast, GAMMA, METRIC),
    f"How soon does each reach {GOOD_RETURN}?": time_to_threshold(frame, [LR, GAMMA], METRIC, GOOD_RETURN),
    "Where does the reward come from?": last.set_index(GAMMA)
    .filter(regex="^reward_components/")
    .groupby(GAMMA)
    .mean()
    .reset_index(),
}
for question, table in tables.items():
    print(f"{question}\n{table.to_string(index=False, float_format='{:.5g}'.format)}\n")
