from commands import cli, isolated, one_thread, photos, python, quick  # noqa: F401
