"""Reports: the data, its saved format and its renderers.

`report.py` and `estimate.py` hold the data, and `render/` reads it. `interface.py` joins the two into the
classes that users get, so the data never refers to a renderer.
"""

from opcost.reports.hardware import Hardware
from opcost.reports.interface import Report, load

__all__ = ["Hardware", "Report", "load"]
