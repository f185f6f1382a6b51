from .utils.atomic import atomic_write, exclusive  # noqa: F401
