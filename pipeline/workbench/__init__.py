"""What the everyday subcommands do: looking at model files, trying steps and rules, and tending the manifest."""
