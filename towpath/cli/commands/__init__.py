"""The commands. `towpath.cli.program` lists them, and imports each module when it is needed."""
