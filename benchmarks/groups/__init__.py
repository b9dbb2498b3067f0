"""One module for each group of rows. Each has `async def measure(run)`, and a line of description."""
