"""The one error that a build raises."""


class BuildError(ImportError):
    """A native library could not be built."""
