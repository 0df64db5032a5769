"""The graph of ATen operators that `fuse`, `profile`, `accelerate` and the compile back end share.

A front end builds the graph (`builder`, `nodes`). `passes` simplifies it, `partition` divides it into
`regions` and calls left to torch, and `runner` generates the Python function that runs those. On a CPU,
neighbouring regions run as one native call (`kinds`, `native`, `memory`). Any other region runs as a
`kernel.Kernel`, which works under autograd.
"""
