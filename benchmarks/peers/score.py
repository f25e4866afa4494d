"""Scoring a file with pandas and a fitted scikit-learn pipeline."""

import joblib
import pandas as pd

risks = joblib.load("pipeline.joblib").predict_proba(pd.read_csv("new.csv"))[:, 1]
pd.DataFrame({"probability": risks}).to_csv("scored.csv", index=False)
