"""How each kind of component is called: its inputs, and the step that a trainer runs."""
