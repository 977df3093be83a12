"""How well the cause of a bank's case can be told from things that should not tell it.

python experiments/benchmarks/shortcuts.py
"""

import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score

from runsleuth.debugger.bank.storage import load_bank

SETTING = ["dataset", "architecture", "steps", "missing"]
# A fault may need a kind of network or few rows, and some harm only under some optimizers.
DETAILS = ["batch_size", "optimizer", "width", "depth", "batchnorm", "dropout", "label_noise"]

if __name__ == "__main__":
    bank = load_bank()
    cases = [bank.case(index) for index in range(len(bank))]
    frame = pd.DataFrame([case["recipe"] | {"missing": ",".join(case["missing"])} for case in cases])
    views = {
        "data set, architecture, run length and missing evidence": pd.get_dummies(frame[SETTING]),
        "those, and " + ", ".join(DETAILS): pd.get_dummies(frame[SETTING + DETAILS]),
        "all the evidence": bank.features,
    }
    print(f"{1 / len(bank.causes):.3f}  chance")
    for name, inputs in views.items():
        forest = RandomForestClassifier(200, min_samples_leaf=3, random_state=0)
        print(f"{cross_val_score(forest, inputs, bank.cause, cv=5).mean():.3f}  {name}")
