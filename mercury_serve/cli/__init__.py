"""The `mercury` command. Each subcommand imports its heavy modules when it runs, so that help is quick."""
