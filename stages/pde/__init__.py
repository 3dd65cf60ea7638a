"""Surrogates of partial differential equations: operators, an autoencoder with its latents, and PDEBench's metrics."""

from typing import TYPE_CHECKING

from pipeline import lazy_exports

if TYPE_CHECKING:
    from stages.pde.autoencode import Autoencode as Autoencode
    from stages.pde.diagrams import SpaceTime as SpaceTime
    from stages.pde.encode import Encode as Encode
    from stages.pde.losses import Pyramid as Pyramid
    from stages.pde.losses import RelativeL2 as RelativeL2
    from stages.pde.metrics import BRMSE as BRMSE
    from stages.pde.metrics import CRMSE as CRMSE
    from stages.pde.metrics import FRMSE as FRMSE
    from stages.pde.metrics import NRMSE as NRMSE
    from stages.pde.metrics import MaxError as MaxError
    from stages.pde.metrics import RelativeL2Error as RelativeL2Error
    from stages.pde.metrics import SampleRMSE as SampleRMSE
    from stages.pde.models import FNO as FNO
    from stages.pde.models import Autoencoder as Autoencoder
    from stages.pde.models import UNet as UNet
    from stages.pde.pdebench import WritePDEBench as WritePDEBench
    from stages.pde.simulate import Simulate as Simulate
else:
    __all__, __getattr__ = lazy_exports(__name__, __file__)
