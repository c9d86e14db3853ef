from commands import cli, isolated  # noqa: F401
