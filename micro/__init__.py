"""microtrain: static-memory neural-network training for microcontrollers."""

from micro import examples as examples
from micro import export as export
from micro.base.errors import MicroError, OMStatus
from micro.data.options import DataOptions
from micro.formats.train_info import TrainInfoBuilder, parse_train_info
from micro.graph import layers
from micro.graph.layers import sequential
from micro.graph.model import Graph, Model
from micro.graph.training import LossInfo, OptimizerInfo, Schedule, TrainingInfo
from micro.hardware.boards import Board, find_board
from micro.ir.program import Plan
from micro.report.summary import Report
from micro.resources.suggestions import NoRoom, Suggestion
from micro.runtime.context import RunOptimizerContext
from micro.runtime.epochs import Metrics
from micro.runtime.handler import OMTrainingHandler
from micro.runtime.metrics import OMMetrics
from micro.runtime.storage import OMTrainingStorage
from micro.runtime.training_loop import History
from micro.session import Session
from micro.workflows.checkpoints import apply_checkpoint
from micro.workflows.deployment import emulate_training, export_c, export_micropython, plan_training
from micro.workflows.evaluation import evaluate_model
from micro.workflows.training import train_model

__all__ = [
    "Board",
    "DataOptions",
    "Graph",
    "History",
    "LossInfo",
    "Metrics",
    "MicroError",
    "Model",
    "NoRoom",
    "OMMetrics",
    "OMStatus",
    "OMTrainingHandler",
    "OMTrainingStorage",
    "OptimizerInfo",
    "Plan",
    "Report",
    "RunOptimizerContext",
    "Schedule",
    "Session",
    "Suggestion",
    "TrainInfoBuilder",
    "TrainingInfo",
    "apply_checkpoint",
    "emulate_training",
    "evaluate_model",
    "export_c",
    "export_micropython",
    "find_board",
    "layers",
    "parse_train_info",
    "plan_training",
    "sequential",
    "train_model",
]
