site_name: opbench
theme:
  name: readthedocs
  highlightjs: false  # It would load a script from another host.
exclude_docs: __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - Check and time:
      - how-to/installing.md
      - how-to/functions.md
      - how-to/kernel.md
      - how-to/speed.md
      - how-to/reports.md
      - how-to/gate.md
      - how-to/cluster.md
  - Models:
      - how-to/models.md
      - how-to/capture.md
      - how-to/pipeline.md
  - Other people's kernels:
      - how-to/acceptance.md
      - how-to/evaluation.md
      - how-to/judge.md
      - how-to/generate.md
  - Extend:
      - how-to/add-an-op.md
      - how-to/opinfo.md
      - how-to/ascend.md
  - Other tools:
      - how-to/migrating.md
      - how-to/importing.md
  - Reference:
      - reference/concepts.md
      - reference/commands.md
      - reference/results.md
      - reference/api.md
      - reference/plugins.md
      - reference/platforms.md
      - reference/datasets.md
      - reference/problem-sets.md
  - Operators:
      - reference/ops/README.md
      - reference/ops/activation.md
      - reference/ops/attention_libraries.md
      - reference/ops/block_sparse_attention.md
      - reference/ops/conv.md
      - reference/ops/embedding_bag_mean.md
      - reference/ops/flash_attention.md
      - reference/ops/grouped_matmul.md
      - reference/ops/loss.md
      - reference/ops/matmul.md
      - reference/ops/moe.md
      - reference/ops/norm.md
      - reference/ops/paged_attention.md
      - reference/ops/rope.md
      - reference/ops/row_libraries.md
      - reference/ops/varlen_attention.md
  - How it works:
      - explanation/checking.md
      - explanation/hazards.md
      - explanation/measuring.md
      - explanation/sealed.md
      - explanation/architecture.md
  - benchmarks.md
