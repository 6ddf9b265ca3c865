"""The version of this package, which the build reads from here, and those of the libraries."""

VERSION = "0.1.0"


def installed(package: str) -> tuple[int, ...]:
    """A library's major and minor version, without importing it. It is `()` if there is none."""
    from importlib import metadata  # This is slow to import, and few commands need it.

    try:
        return tuple(int(part) for part in metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        return ()
