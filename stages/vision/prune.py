from stages.prune.stage import Prune as Prune
