"""What `farhand demo` runs: a small project with a fault, and a script in the model's place."""
