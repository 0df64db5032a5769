"""Lower ATen operators to the compiler's expression graph.

`translation.translate` is the entry point: it turns a `fragment.Fragment` of ATen calls into one kernel's
program. Each family of operators has a table of rules: `pointwise`, `reductions`, `views`, `indexing` and
`products`. Before that, while calls are recorded, `decompositions` and `losses` split composite operators.
"""
