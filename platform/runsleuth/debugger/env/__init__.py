"""The rules of the debugger env. `runsleuth.env` registers its id."""
