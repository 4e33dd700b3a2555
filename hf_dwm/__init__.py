"""Watermark image datasets and classifiers, and prove their use from a model's answers."""

import lazy_loader

__version__ = "0.2.0"

# The public names are listed in __init__.pyi and imported on first use, since torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
