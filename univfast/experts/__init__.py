"""Complete recognisers: shallow and deep experts, and object-centric pooling."""

import lazy_loader

# The names are in __init__.pyi. One recipe need not wait for the imports of another.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
