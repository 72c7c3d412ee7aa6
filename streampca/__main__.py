"""The entry point of `python -m streampca`."""

from streampca.cli import main

if __name__ == "__main__":
    main()
