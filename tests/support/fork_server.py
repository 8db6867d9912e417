"""What the tests' fork server imports once, where each of a few thousand short-lived workers would do so again."""

import importlib

from opbench import plugins
from opbench.worker.registry import installed_plugins


def preload():
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    installed_plugins()
    plugins.load_group("loaders")
    for found in (plugins.load_group, plugins._entry_points):
        found.cache_clear()  # Tests add and remove plugins, so each worker still looks for them.
