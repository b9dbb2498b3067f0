"""Shows a session as it runs. `Display` joins the parts; a prompt of its own can use them singly."""
