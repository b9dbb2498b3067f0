"""Code generated from `proto/` by `make wire`."""
