"""Classification and segmentation of images."""

from typing import TYPE_CHECKING

from pipeline import lazy_exports

if TYPE_CHECKING:
    from pipeline import Augment as Augment
    from stages.vision.classify import Classify as Classify
    from stages.vision.metrics import AUC as AUC
    from stages.vision.metrics import Accuracy as Accuracy
    from stages.vision.metrics import Confusion as Confusion
    from stages.vision.metrics import Mistakes as Mistakes
    from stages.vision.metrics import Precision as Precision
    from stages.vision.metrics import Recall as Recall
    from stages.vision.models import ShuffleNetV2 as ShuffleNetV2
    from stages.vision.models import SmallCNN as SmallCNN
    from stages.vision.overlap import Dice as Dice
    from stages.vision.overlap import IoU as IoU
    from stages.vision.overlays import Overlays as Overlays
    from stages.vision.segment import Segment as Segment
else:
    __all__, __getattr__ = lazy_exports(__name__, __file__)
