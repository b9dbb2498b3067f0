"""The tools that a model can call, as pure translators."""
