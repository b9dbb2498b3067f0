"""Named resources, such as processes and terminals, which outlive the operations that act on them."""
