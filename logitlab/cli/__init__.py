"""The command line: settings in, a task run, a summary printed."""
