"""Interatomic potentials."""

from typing import TYPE_CHECKING

from pipeline import lazy_exports

if TYPE_CHECKING:
    from stages.atoms.deepmd import DeePMD as DeePMD
    from stages.atoms.extxyz import ExtXYZ as ExtXYZ
    from stages.atoms.neighbor_stages import NeighborList as NeighborList
    from stages.atoms.neighbor_stages import NeighborStats as NeighborStats
    from stages.atoms.neighbors import Neighborhood as Neighborhood
    from stages.atoms.sampling import Systems as Systems
else:
    __all__, __getattr__ = lazy_exports(__name__, __file__)
