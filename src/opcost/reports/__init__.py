"""Reports: the data, its saved format and its renderers.

`report.py` and `estimate.py` hold the data, and `render/` reads it. `interface.py` joins the two into the
classes that users get, so the data never refers to a renderer.
"""
