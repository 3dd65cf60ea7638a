"""Interatomic potentials."""

from typing import TYPE_CHECKING

from pipeline import lazy_exports

if TYPE_CHECKING:
    from stages.atoms.calculator import Calculator as Calculator
    from stages.atoms.calculator import DeviationLog as DeviationLog
    from stages.atoms.deepmd import DeePMD as DeePMD
    from stages.atoms.descriptors import Hybrid as Hybrid
    from stages.atoms.descriptors import LocFrame as LocFrame
    from stages.atoms.descriptors import SeA as SeA
    from stages.atoms.descriptors import SeAtten as SeAtten
    from stages.atoms.descriptors import SeAttenV2 as SeAttenV2
    from stages.atoms.descriptors import SeR as SeR
    from stages.atoms.exploration import ModelDeviation as ModelDeviation
    from stages.atoms.extxyz import ExtXYZ as ExtXYZ
    from stages.atoms.kit.format import DeePMDFile as DeePMDFile
    from stages.atoms.lifecycle import Compress as Compress
    from stages.atoms.lifecycle import Freeze as Freeze
    from stages.atoms.models import DeepDipole as DeepDipole
    from stages.atoms.models import DeepPotential as DeepPotential
    from stages.atoms.modifier import DipoleCharge as DipoleCharge
    from stages.atoms.neighbor_stages import NeighborList as NeighborList
    from stages.atoms.neighbor_stages import NeighborStats as NeighborStats
    from stages.atoms.neighbors import Neighborhood as Neighborhood
    from stages.atoms.sampling import Systems as Systems
    from stages.atoms.schedule import ExponentialDecay as ExponentialDecay
    from stages.atoms.tasks import Dipole as Dipole
    from stages.atoms.tasks import Potential as Potential
else:
    __all__, __getattr__ = lazy_exports(__name__, __file__)
