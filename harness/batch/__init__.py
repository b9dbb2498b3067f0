"""Runs many tasks in one process, and records them in a results file from which a later run resumes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
