"""`python -m opbench`."""

from opbench.cli.main import main

main()
