"""`python -m habitome` is the same as `habitome`."""

from habitome.cli import main

if __name__ == "__main__":
    main()
