"""wsqueue beside its peers. ``python -m benchmarks --help`` lists what is measured, and docs/benchmarks.rst how."""
