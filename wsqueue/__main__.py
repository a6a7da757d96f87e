"""``python -m wsqueue`` is the ``wsqueue`` command."""

from wsqueue.cli import main

if __name__ == "__main__":
    main(prog_name="wsqueue")
