"""`@opcost.fuse`: trace plain torch code as it runs, and run kernels in its place.

A call takes these steps, which `fuse.fuse` lists in order:

1. `guards` reads all that the function could see. If the guarded cache has a call that saw the same, its
   kernels run, and the function's Python doesn't.
2. Otherwise `traced` runs the function on proxies (`arguments`, `proxy`). The `tracer` follows each torch
   call down the function's `trace_tree`, and has the `recorder` add those that are new.
3. `compiled` turns a new path into kernels. They run, and `kept` gives values to the proxies that the
   function has stored.
4. The call joins the cache, if `guards` can show that its Python had no other input and no other effect.

Code that could tell a proxy from its tensor (`identity`) runs as plain torch. The functions of
`opcost.functional` take the same steps in `library`, but need no `guards`, as they read only their arguments.
"""

from opcost.fusion.fuse import fuse
from opcost.fusion.proxy import is_tracing

__all__ = ["fuse", "is_tracing"]
