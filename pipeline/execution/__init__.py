"""Planning a run and carrying it out. `api.py` is the way in, and the other files are best read in this order:

| Step | Files |
|---|---|
| Give each stage its key | `node.py`, `graph.py` |
| Decide what runs, and say why | `plan.py`, `storing.py`, `estimates.py`, `reasons.py`, `unkeyed.py` |
| Get a stage's rows | `resolver.py`, `readers.py`, and for a loader `views.py` |
| Run the plan | `runner.py`, then `fitting.py`, `writing.py` and `jobs.py` |
| Spread the work | `schedulers.py`, `clusters.py`, `slurm.py`, `side_by_side.py` |
| Tell of results | `result.py`, `notebook.py`, `history.py`, `past.py`, and for `gc` `needs.py` |
"""
