"""``python -m opcost``."""

from opcost.cli import main

raise SystemExit(main())
