"""`opbench pipeline`: opbench on data loaders and model runs. See docs/pipeline.md."""
