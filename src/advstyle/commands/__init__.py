"""The Python functions behind the commands, one a file."""
