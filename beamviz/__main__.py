"""``python -m beamviz``, which is also how torchrun starts it."""

from beamviz.cli import main

if __name__ == "__main__":
    main()
