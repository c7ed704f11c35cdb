"""The table of settings, from which the flags, the API's arguments, the checks and the help all come."""
