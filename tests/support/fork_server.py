"""What the tests' fork server imports once, where each of their many short-lived workers would do so again."""

import importlib

from opbench import plugins
from opbench.worker.registry import installed_plugins
from opbench_triton.release import missing_triton


def preload():
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    installed_plugins()
    plugins.load_group("loaders")
    for found in (plugins.load_group, plugins._entry_points, missing_triton):
        found.cache_clear()  # Tests add and remove packages, so each worker still looks for them.
