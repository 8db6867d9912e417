"""Is an operator right, how fast is it really, and may it ship?

The names here are the public API. Each is imported on first use, so that only code which needs torch pays for it.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opbench.analysis.comparison import Comparison as Comparison, Finding as Finding
    from opbench.analysis.report import Report as Report
    from opbench.analysis.tiers import tier_error as tier_error
    from opbench.analysis.uncertainty import time_ratio_interval as time_ratio_interval
    from opbench.api.capturing import capture as capture
    from opbench.api.execution import execute as execute, run as run
    from opbench.api.gating import compare as compare, write_baseline as write_baseline
    from opbench.api.importing import import_results as import_results
    from opbench.api.placement import devices_of as devices_of
    from opbench.api.planning import catalogue as catalogue, plan as plan, plugin_sources as plugin_sources
    from opbench.api.reporting import merge as merge, report as report
    from opbench.cli.options import json_option as json_option, run_options as run_options
    from opbench.cli.progress import execute_with_progress as execute_with_progress
    from opbench.errors import (
        BadCase as BadCase,
        BadInput as BadInput,
        OpbenchError as OpbenchError,
        Rejected as Rejected,
        Unsupported as Unsupported,
        describe as describe,
    )
    from opbench.hookspecs import hookimpl as hookimpl
    from opbench.logs import log as log
    from opbench.model.catalogue import Catalogue as Catalogue, OpInfo as OpInfo
    from opbench.model.codec import from_data as from_data, to_data as to_data, to_json as to_json
    from opbench.model.device import Device as Device, Environment as Environment, Peaks as Peaks
    from opbench.model.dtypes import dtype_name as dtype_name
    from opbench.model.extensions import (
        Executor as Executor,
        Importer as Importer,
        Loader as Loader,
        Metric as Metric,
        MetricContext as MetricContext,
        Reporter as Reporter,
    )
    from opbench.model.flags import FLAGS as FLAGS
    from opbench.model.floor import floor_us as floor_us
    from opbench.model.job import Job as Job, Source as Source
    from opbench.model.keys import job_key as job_key
    from opbench.model.op import Implementation as Implementation, Match as Match, Op as Op
    from opbench.model.result import (
        Check as Check,
        Result as Result,
        Timing as Timing,
        Work as Work,
        exit_code as exit_code,
        timestamp as timestamp,
    )
    from opbench.model.run import Run as Run, RunInfo as RunInfo
    from opbench.model.settings import SCOPES as SCOPES, Scope as Scope, Settings as Settings
    from opbench.model.summary import with_samples as with_samples
    from opbench.processes.child import without_secrets as without_secrets
    from opbench.reporters.flat import flat_row as flat_row
    from opbench.reporters.naming import backend_name as backend_name, case_keys as case_keys
    from opbench.reporters.overview import overviews as overviews
    from opbench.reporters.table import print_table as print_table
    from opbench.reporters.text import (
        format_case as format_case,
        format_time as format_time,
        format_value as format_value,
        plain_table as plain_table,
        printable as printable,
    )
    from opbench.runner.local import run_locally as run_locally
    from opbench.store.documents import read_document as read_document
    from opbench.store.files import cache_dir as cache_dir, read_text as read_text, write_text as write_text
    from opbench.store.reading import load as load, load_runs as load_runs
    from opbench.store.writing import new_run_folder as new_run_folder, refuse_used as refuse_used
    from opbench.worker.bench import bench as bench
    from opbench.worker.capture import Capture as Capture
    from opbench.worker.case import Case as Case, torch_dtype as torch_dtype
    from opbench.worker.check import Trial as Trial, check_close as check_close, merge_checks as merge_checks
    from opbench.worker.formats import (
        MX_BLOCK as MX_BLOCK,
        QuantFormat as QuantFormat,
        dequantize as dequantize,
        quantize as quantize,
        relative_distance as relative_distance,
    )
    from opbench.worker.loose_files import import_file as import_file
    from opbench.worker.platform import Platform as Platform, Telemetry as Telemetry
    from opbench.worker.registry import registry as registry
    from opbench.worker.timers import EventTimer as EventTimer, Sample as Sample, Timer as Timer
    from opbench.worker.tolerance import Expected as Expected

_HOMES = {
    "analysis.comparison": ("Comparison", "Finding"),
    "analysis.report": ("Report",),
    "analysis.tiers": ("tier_error",),
    "analysis.uncertainty": ("time_ratio_interval",),
    "api.capturing": ("capture",),
    "api.execution": ("execute", "run"),
    "api.gating": ("compare", "write_baseline"),
    "api.importing": ("import_results",),
    "api.placement": ("devices_of",),
    "api.planning": ("catalogue", "plan", "plugin_sources"),
    "api.reporting": ("merge", "report"),
    "cli.options": ("json_option", "run_options"),
    "cli.progress": ("execute_with_progress",),
    "errors": ("BadCase", "BadInput", "OpbenchError", "Rejected", "Unsupported", "describe"),
    "hookspecs": ("hookimpl",),
    "logs": ("log",),
    "model.catalogue": ("Catalogue", "OpInfo"),
    "model.codec": ("from_data", "to_data", "to_json"),
    "model.device": ("Device", "Environment", "Peaks"),
    "model.dtypes": ("dtype_name",),
    "model.extensions": ("Executor", "Importer", "Loader", "Metric", "MetricContext", "Reporter"),
    "model.flags": ("FLAGS",),
    "model.floor": ("floor_us",),
    "model.job": ("Job", "Source"),
    "model.keys": ("job_key",),
    "model.op": ("Implementation", "Match", "Op"),
    "model.result": ("Check", "Result", "Timing", "Work", "exit_code", "timestamp"),
    "model.run": ("Run", "RunInfo"),
    "model.settings": ("SCOPES", "Scope", "Settings"),
    "model.summary": ("with_samples",),
    "processes.child": ("without_secrets",),
    "reporters.flat": ("flat_row",),
    "reporters.naming": ("backend_name", "case_keys"),
    "reporters.overview": ("overviews",),
    "reporters.table": ("print_table",),
    "reporters.text": ("format_case", "format_time", "format_value", "plain_table", "printable"),
    "runner.local": ("run_locally",),
    "store.documents": ("read_document",),
    "store.files": ("cache_dir", "read_text", "write_text"),
    "store.reading": ("load", "load_runs"),
    "store.writing": ("new_run_folder", "refuse_used"),
    "worker.bench": ("bench",),
    "worker.capture": ("Capture",),
    "worker.case": ("Case", "torch_dtype"),
    "worker.check": ("Trial", "check_close", "merge_checks"),
    "worker.formats": ("MX_BLOCK", "QuantFormat", "dequantize", "quantize", "relative_distance"),
    "worker.loose_files": ("import_file",),
    "worker.platform": ("Platform", "Telemetry"),
    "worker.registry": ("registry",),
    "worker.timers": ("EventTimer", "Sample", "Timer"),
    "worker.tolerance": ("Expected",),
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> object:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'opbench' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"opbench.{_HOME_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
