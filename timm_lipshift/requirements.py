from .utils.requirements import how_to_install  # noqa: F401
