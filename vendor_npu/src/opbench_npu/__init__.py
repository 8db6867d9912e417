"""Huawei Ascend for opbench. Contract-tested, not yet run on Ascend hardware."""
