"""Trains one of d3rlpy's algorithms on a log, in d3rlpy's own environment. logs.py runs this.

python experiments/d3rlpy_peer.py ALGORITHM UPDATES SEED LOG.npz

It writes lines of JSON: its seconds, then actions for each batch of observations that it reads.
"""

import json
import sys
import time

import d3rlpy
import numpy as np
import structlog
import torch

algorithm, updates, seed, log = sys.argv[1:]
output, sys.stdout = sys.stdout, sys.stderr  # d3rlpy prints its logs.
structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
d3rlpy.seed(int(seed))
torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()  # Its imports are not timed.
started = time.process_time()
dataset = d3rlpy.dataset.MDPDataset(**np.load(log))
scalers = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
if not algorithm.startswith("Discrete"):
    scalers["action_scaler"] = d3rlpy.preprocessing.MinMaxActionScaler()
learner = getattr(d3rlpy.algos, f"{algorithm}Config")(**scalers).create()
logger = d3rlpy.logging.NoopAdapterFactory()
learner.fit(dataset, int(updates), int(updates), logger_adapter=logger, show_progress=False)
print(time.process_time() - started, file=output, flush=True)
for line in sys.stdin:
    print(learner.predict(np.array(json.loads(line), np.float32)).tolist(), file=output, flush=True)
