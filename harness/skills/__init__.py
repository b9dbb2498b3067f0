"""What a project and its user have written for the model: skills and AGENTS.md."""

import lazy_loader

# The pure translators need only `Skill`, and should not load the code that reads disks and fills sandboxes.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
