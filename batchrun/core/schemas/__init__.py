"""JSON schemas: the form in which a grammar is made of one, and the check of a finished answer."""
