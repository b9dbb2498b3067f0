"""What a command is given: flags, arguments, environment variables, config.toml and tasks files."""
