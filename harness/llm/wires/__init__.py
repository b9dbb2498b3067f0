"""One module for each provider API ("wire format"). They encode requests and parse events, with no I/O."""
