"""`python -m lowerdeck` is the `lowerdeck` command."""

from lowerdeck.cli import main

main(prog_name="lowerdeck")
