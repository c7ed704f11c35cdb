"""Tasks, which say how the rows of a user's own table become requests.

`file` reads a task file into the typed `Task` of `task`. `compiled` turns that, or the flag --questions, into the
`CompiledTask` that the record parser applies to each row. `templates` and the modules it uses run a task's Jinja.
"""
