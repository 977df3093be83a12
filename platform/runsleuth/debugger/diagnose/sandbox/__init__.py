"""Keeps a script's writes away from the user's files. It guards against accidents, and is no security boundary.

`supervisor` starts the script. It tries `namespace` and `mounts` first, where the kernel lays a throwaway overlay on
every folder. Where that is refused, the script runs in a `working_copy`, behind a `fence` and a `guard`.
"""
