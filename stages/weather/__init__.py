"""Weather: ensemble models that fill in masked space-time tokens of several fields."""

from typing import TYPE_CHECKING

from pipeline import lazy_exports

if TYPE_CHECKING:
    from stages.weather.masks import BertMask as BertMask
    from stages.weather.masks import ForecastMask as ForecastMask
    from stages.weather.masks import InterpolationMask as InterpolationMask
    from stages.weather.masks import Mask as Mask
    from stages.weather.model import MultiFieldTransformer as MultiFieldTransformer
    from stages.weather.samples import Tokens as Tokens
    from stages.weather.task import MaskedTokens as MaskedTokens
else:
    __all__, __getattr__ = lazy_exports(__name__, __file__)
