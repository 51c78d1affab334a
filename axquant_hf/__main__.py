"""`python -m axquant_hf`, which is also how `accelerate launch -m` starts the command."""

from .cli import main

raise SystemExit(main())
