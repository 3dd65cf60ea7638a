"""The stages `evaluate`, `climatology` and `scorecard`.

An evaluation goes through these modules, from top to bottom:

    evaluation            its fields, and their checks while a run is planned
    scoring, foreign      frames of forecasts beside their truth: from a model, or from a store
                          (the baselines come from `climatology`, `linear` and `given`)
    tally                 each metric's sums, by forecaster, lead, level, region and group
    ledger, bootstrap     the same sums for each initial time, and the intervals that follow from them
    results, drawing      the scores' files, and their pictures

A `scorecard` reads the ledgers of several evaluations. `contest` compares them, and `presenting` lays that out.
"""
