"""`kvgrove bench tree`, `step` and `fleet`: the real code under made-up load, with no server."""
