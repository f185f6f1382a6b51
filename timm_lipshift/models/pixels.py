from ..proof.devices import converted

__all__ = ["converted"]
