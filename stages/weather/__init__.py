"""Weather: ensemble models that fill in masked space-time tokens of several fields."""

from typing import TYPE_CHECKING

from pipeline import lazy_exports

if TYPE_CHECKING:
    from stages.weather.masks import Bert as Bert
    from stages.weather.masks import Future as Future
    from stages.weather.masks import Gap as Gap
    from stages.weather.masks import Mask as Mask
    from stages.weather.model import MultiFieldTransformer as MultiFieldTransformer
    from stages.weather.samples import Tokens as Tokens
    from stages.weather.task import MaskedTokens as MaskedTokens
else:
    __all__, __getattr__ = lazy_exports(__name__, __file__)
