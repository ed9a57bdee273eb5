"""The errors that users see. Each message names the cause and, where there is one, the fix."""


class MusterError(Exception):
    """A request was refused or failed."""

    exit_status = 1


class InvalidInput(MusterError):
    """A file, flag or value cannot be understood."""

    exit_status = 2


class CreatedInCluster(MusterError):
    """The server runs no commands. Its client knows from the `code` to create the job itself."""

    code = "created-in-cluster"


class TooManyStreams(MusterError):
    """The server will keep no more requests open for now, though it answers others."""

    status = 429
    code = "too-many-streams"


DIRECTORY_DELETED = "The current directory has been deleted. Change to another."
