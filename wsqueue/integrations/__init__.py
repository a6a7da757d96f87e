"""wsqueue inside other programs. Each module needs its own extra, so this one imports none of them."""
