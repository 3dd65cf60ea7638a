"""The engine: catalogs, the cache, the loader and the training loop. It knows no science.

Every public name is exported here, and listed in docs/api.md or docs/extending.md. Each is imported on first use,
so that the command starts fast and torch is loaded only by what needs it.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline import devices as devices
    from pipeline import events as events
    from pipeline import limits as limits
    from pipeline import pictures as pictures
    from pipeline.arrays import extents as extents
    from pipeline.arrays import moments as moments
    from pipeline.arrays import serial as serial
    from pipeline.arrays.boxes import BoxReader as BoxReader
    from pipeline.arrays.boxes import Fetched as Fetched
    from pipeline.arrays.groups import ArrayGroup as ArrayGroup
    from pipeline.arrays.groups import ArrayInfo as ArrayInfo
    from pipeline.arrays.groups import coordinate_names as coordinate_names
    from pipeline.arrays.named import View as View
    from pipeline.arrays.sampling import Sampling as Sampling
    from pipeline.arrays.schema import Codec as Codec
    from pipeline.arrays.schema import Index as Index
    from pipeline.arrays.schema import Rows as Rows
    from pipeline.arrays.schema import Schema as Schema
    from pipeline.catalog.catalog import Catalog as Catalog
    from pipeline.catalog.importer import Imported as Imported
    from pipeline.catalog.importer import Importer as Importer
    from pipeline.conventions import axes as axes
    from pipeline.conventions import forecasts as forecasts
    from pipeline.conventions import grids as grids
    from pipeline.conventions import packing as packing
    from pipeline.conventions import quantities as quantities
    from pipeline.conventions import times as times
    from pipeline.conventions.spellings import canonical_unit as canonical_unit
    from pipeline.conventions.spellings import linear_conversion as linear_conversion
    from pipeline.conventions.spellings import same_unit as same_unit
    from pipeline.errors import CatalogError as CatalogError
    from pipeline.errors import ConfigError as ConfigError
    from pipeline.errors import DataError as DataError
    from pipeline.errors import PipelineError as PipelineError
    from pipeline.errors import StageError as StageError
    from pipeline.errors import StorageError as StorageError
    from pipeline.errors import blaming as blaming
    from pipeline.errors import suggest as suggest
    from pipeline.execution.api import plan as plan
    from pipeline.execution.api import run as run
    from pipeline.execution.result import Result as Result
    from pipeline.exports import lazy_exports as lazy_exports
    from pipeline.graph.chain import Chain as Chain
    from pipeline.graph.chain import replay as replay
    from pipeline.graph.chain import row_for_row as row_for_row
    from pipeline.graph.component import Component as Component
    from pipeline.graph.component import Role as Role
    from pipeline.graph.component import Url as Url
    from pipeline.graph.data import Context as Context
    from pipeline.graph.data import DataStage as DataStage
    from pipeline.graph.data import GivesRows as GivesRows
    from pipeline.graph.data import Surveyor as Surveyor
    from pipeline.graph.data import Views as Views
    from pipeline.graph.job import Job as Job
    from pipeline.graph.job import JobContext as JobContext
    from pipeline.graph.job import Outcome as Outcome
    from pipeline.graph.job import StoredData as StoredData
    from pipeline.graph.stage import Resources as Resources
    from pipeline.graph.stage import Stage as Stage
    from pipeline.graph.stage import name_of as name_of
    from pipeline.graph.stage import swept_values as swept_values
    from pipeline.graph.transform import Transform as Transform
    from pipeline.hooks.evaluator import BackwardHook as BackwardHook
    from pipeline.hooks.evaluator import Evaluator as Evaluator
    from pipeline.hooks.evaluator import ForwardHook as ForwardHook
    from pipeline.hooks.evaluator import TensorHook as TensorHook
    from pipeline.hooks.function_evaluator import FunctionEvaluator as FunctionEvaluator
    from pipeline.hooks.lightning_evaluator import LightningEvaluator as LightningEvaluator
    from pipeline.hooks.refinement import Refinement as Refinement
    from pipeline.inference.identities import Identities as Identities
    from pipeline.inference.labelling import Labeller as Labeller
    from pipeline.inference.loaded import load_model as load_model
    from pipeline.inference.metric import Comparison as Comparison
    from pipeline.inference.metric import Metric as Metric
    from pipeline.inference.predictor import Predictor as Predictor
    from pipeline.inference.saved import SavedModel as SavedModel
    from pipeline.loader.dataset import ShardedDataset as ShardedDataset
    from pipeline.loader.order.shuffle import mix as mix
    from pipeline.loader.sampler import Population as Population
    from pipeline.loader.sampler import Sampler as Sampler
    from pipeline.models.augment import Augment as Augment
    from pipeline.models.folder import ModelFolder as ModelFolder
    from pipeline.models.folder import restore_model as restore_model
    from pipeline.models.formats import ForeignModel as ForeignModel
    from pipeline.models.formats import ModelFormat as ModelFormat
    from pipeline.models.grid_task import Geometry as Geometry
    from pipeline.models.grid_task import GridTask as GridTask
    from pipeline.models.mesh import Mesh as Mesh
    from pipeline.models.parts import Loss as Loss
    from pipeline.models.parts import Model as Model
    from pipeline.models.parts import Optimizer as Optimizer
    from pipeline.models.parts import Scheduler as Scheduler
    from pipeline.models.task import Prediction as Prediction
    from pipeline.models.task import Spec as Spec
    from pipeline.models.task import Step as Step
    from pipeline.models.task import Task as Task
    from pipeline.models.tiles import Mosaic as Mosaic
    from pipeline.models.tiles import Tiling as Tiling
    from pipeline.ranks.launch import borrowed_device as borrowed_device
    from pipeline.ranks.launch import launch as launch
    from pipeline.ranks.world import World as World
    from pipeline.storage import urls as urls
    from pipeline.storage.access import Storage as Storage
    from pipeline.storage.entries import Entry as Entry
    from pipeline.training import tuning as tuning
    from pipeline.training.figures import Figures as Figures
    from pipeline.training.tracking import Run as Run
    from pipeline.training.tracking import Tracker as Tracker
    from pipeline.training.training import Trained as Trained
    from pipeline.training.training import Training as Training
    from pipeline.zarr import files as files
    from pipeline.zarr.group import ZarrGroup as ZarrGroup
    from pipeline.zarr.references import Reference as Reference
    from pipeline.zarr.references import ReferencedGroup as ReferencedGroup
    from pipeline.zarr.references import References as References
    from pipeline.zarr.shards import ShardFormat as ShardFormat
    from pipeline.zarr.store import open_store as open_store
    from pipeline.zarr.unwritten import UnwrittenRows as UnwrittenRows
    from pipeline.zarr.versions import Listing as Listing
    from pipeline.zarr.writer import GroupWriter as GroupWriter
else:
    from pipeline.exports import lazy_exports

    __all__, __getattr__ = lazy_exports(__name__, __file__)

__version__ = "0.1.0"
