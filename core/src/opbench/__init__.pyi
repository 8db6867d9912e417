from .authoring.case import Case as Case
from .authoring.checks import Expected as Expected, Trial as Trial
from .authoring.extensions import (
    Dataset as Dataset,
    Dialect as Dialect,
    Executor as Executor,
    Importer as Importer,
    Loader as Loader,
    Metric as Metric,
    MetricContext as MetricContext,
    Overlay as Overlay,
    Reporter as Reporter,
)
from .authoring.op import Implementation as Implementation, Match as Match, Op as Op
from .authoring.platform import Platform as Platform
from .authoring.quantize import QuantFormat as QuantFormat, dequantize as dequantize, quantize as quantize
from .authoring.timers import EventTimer as EventTimer, Sample as Sample, Timer as Timer
from .cli.options import run_options as run_options
from .cli.progress import execute_with_progress as execute_with_progress
from .engine.engine import Engine as Engine
from .engine.execute import execute as execute, run as run
from .engine.plan import catalogue as catalogue, plan as plan
from .errors import (
    BadCase as BadCase,
    BadInput as BadInput,
    OpbenchError as OpbenchError,
    ReasonCode as ReasonCode,
    Rejected as Rejected,
    Unsupported as Unsupported,
)
from .files.text import write_text as write_text
from .functions.api import check as check, tune as tune
from .functions.results import CheckFailed as CheckFailed, Results as Results
from .functions.tuned import Tuned as Tuned
from .gate.compare import compare as compare, write_baseline as write_baseline
from .gate.comparison import Comparison as Comparison, Finding as Finding
from .hookspecs import hookimpl as hookimpl
from .model.catalogue import Catalogue as Catalogue, OpInfo as OpInfo
from .model.device import Device as Device, Environment as Environment, Peaks as Peaks, Telemetry as Telemetry
from .model.job import Job as Job
from .model.result import (
    Check as Check,
    Launch as Launch,
    Result as Result,
    Timing as Timing,
    Work as Work,
    exit_code as exit_code,
)
from .model.settings import Scope as Scope, Settings as Settings
from .model.source import Source as Source
from .recording.recorder import Capture as Capture
from .recording.suite import capture as capture
from .reports.explain import explain as explain
from .reports.report import Report as Report
from .reports.terminal import print_table as print_table
from .reports.write import merge as merge, report as report
from .results.run_folder import load as load
from .worker.compare.results import check_close as check_close
from .worker.timing.bench import bench as bench
