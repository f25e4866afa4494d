"""What a PyMC user would write for a posterior of the table in argv[1]: the fit, its summary and its file."""

import sys

import arviz as az
import pandas as pd
import pymc as pm

frame = pd.read_csv(sys.argv[1])
X = frame.drop(columns="y")
with pm.Model(coords={"term": X.columns}):
    slopes = pm.Normal("slopes", 0, 2.5, dims="term")
    z = pm.Flat("intercept") + pm.math.dot(((X - X.mean()) / X.std()).to_numpy(), slopes)
    pm.Bernoulli("y", logit_p=z, observed=frame["y"])
    trace = pm.sample(chains=4, nuts_sampler="nutpie", progressbar=False, random_seed=1)
print(az.summary(trace))
trace.to_netcdf("draws.nc")
