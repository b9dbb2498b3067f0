"""Shows a session as it runs. `SessionDisplay` joins the parts; a prompt of its own can use them singly."""
