# A GitHub Actions workflow that gates your kernels. Copy it to .github/workflows/.
# It needs a committed baseline.json, and an otherwise idle runner with the same model of GPU, torch and opbench.
name: kernels
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    # A pull request's code runs on your machine, so those from forks are left out.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      # For a baseline of opbench.check, run your program here instead, and compare with --filter backend=kernel.
      - run: opbench run --like baseline.json --out current
      - if: ${{ !cancelled() }}
        run: opbench compare baseline.json current --out gate.xml --out gate.md
      - if: ${{ !cancelled() }}
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: opbench
          path: |
            current
            gate.xml
