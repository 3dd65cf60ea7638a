"""The library of stages and of the parts that training is put together from.

It uses only what `pipeline` exports, so a user's own stage can do all that these can.
"""

from typing import TYPE_CHECKING

from pipeline import lazy_exports

if TYPE_CHECKING:
    from stages.concat import Concat as Concat
    from stages.derive import Derive as Derive
    from stages.evaluate.climatology import Climatology as Climatology
    from stages.evaluate.scorecard import Scorecard as Scorecard
    from stages.evaluate.stage import Evaluate as Evaluate
    from stages.export.stage import Export as Export
    from stages.fetch.stage import Fetch as Fetch
    from stages.fill import Fill as Fill
    from stages.forecast import Forecast as Forecast
    from stages.load_model import LoadModel as LoadModel
    from stages.losses import EnsembleLoss as EnsembleLoss
    from stages.merge import Merge as Merge
    from stages.models import GraphNetwork as GraphNetwork
    from stages.models import TokenTransformer as TokenTransformer
    from stages.normalize import Normalize as Normalize
    from stages.optimizers import SGD as SGD
    from stages.optimizers import Adam as Adam
    from stages.optimizers import AdamW as AdamW
    from stages.optimizers import Cosine as Cosine
    from stages.predict.stage import Predict as Predict
    from stages.prune.pruner import Pruner as Pruner
    from stages.prune.stage import Prune as Prune
    from stages.regrid import Regrid as Regrid
    from stages.rename import Rename as Rename
    from stages.resample import Resample as Resample
    from stages.samplers import Weighted as Weighted
    from stages.select import Select as Select
    from stages.sources.reader import Contents as Contents
    from stages.sources.reader import Reader as Reader
    from stages.split import Split as Split
    from stages.supervised import Supervised as Supervised
    from stages.tensors.tokens import from_tokens as from_tokens
    from stages.tensors.tokens import to_tokens as to_tokens
    from stages.tokenize import Tokenize as Tokenize
    from stages.train import Train as Train
    from stages.write import Write as Write
else:
    __all__, __getattr__ = lazy_exports(__name__, __file__)
