"""One module for each wire format. They spell requests and read events, and do no I/O."""
